//! Linux: shared pages, sockets, threads, time, `fork` and exit.

pub mod exit;
pub mod fork;
pub mod futex;
pub mod locks;
pub mod pages;
pub mod patience;
pub mod singleton;
pub mod socket;
pub mod thread;

pub use fork::{Fd, Local, PerProcess};
pub use patience::Patience;
pub use thread::Mutex;
