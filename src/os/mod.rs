//! Linux: shared pages, sockets, threads, time, `fork` and exit.

pub mod exit;
pub mod fork;
pub mod futex;
pub mod locks;
pub mod log;
pub mod pages;
pub mod patience;
pub mod prefetch;
pub mod singleton;
pub mod socket;
pub mod stop;
pub mod thread;
pub mod trace;

pub use fork::{Fd, Local, PerProcess};
pub(crate) use log::debug;
pub use patience::Deadline;
pub use thread::Mutex;
