//! Linux: shared pages, sockets, threads, time, `fork` and exit.

pub mod futex;
mod deadline;
pub mod prefetch;
pub mod stop;
pub mod trace;
mod mutex;
mod fork;
pub mod locks;
pub mod log;
pub mod pages;
pub mod singleton;
mod socket;
mod hooks;
pub mod exit;
pub mod thread;

pub use deadline::{Deadline, SIGNAL_INTERVAL, check_signals, now, on_signals};
pub use fork::{Fd, Global, Local, PerProcess};
pub use hooks::Hooks;
pub use locks::Lock;
pub(crate) use log::debug;
pub use mutex::Mutex;
pub use pages::{AtomicCell, Mmap, SharedArray};
pub use socket::{MAX_FILES, Socket};
pub use thread::Ticker;
pub use trace::step;
