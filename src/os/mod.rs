//! Linux: shared pages, sockets, threads, time, `fork` and exit.

pub mod futex;
pub mod deadline;
pub mod prefetch;
pub mod stop;
pub mod trace;
mod mutex;
pub mod fork;
pub mod locks;
pub mod log;
pub mod pages;
pub mod singleton;
pub mod socket;
mod hooks;
pub mod exit;
pub mod thread;

pub use deadline::Deadline;
pub use fork::{Fd, Local, PerProcess};
pub use hooks::Hooks;
pub(crate) use log::debug;
pub use mutex::Mutex;
