//! Checks the product's own state machines under every interleaving, by compiling their files
//! against loom's atomics. Each control leaves out one step, and loom must then find the fault.

mod fences;
mod futex;
mod leases;
mod rings;

use loom::sync::atomic;

#[path = "../../src/channel/bell.rs"]
mod bell;
#[allow(dead_code)]
#[path = "../../src/channel/ring.rs"]
mod ring;
#[allow(dead_code)]
#[path = "../../src/peer/state.rs"]
mod state;
#[path = "../../src/fence/word.rs"]
mod word;
