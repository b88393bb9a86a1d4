//! The handles of torch's own sharing, which an unmodified torch exports with `_share_cuda_()`.
//!
//! This is the one place that waits on an IPC event, which a dead producer never releases. An
//! export stays counted until the lease on it ends, so the reaper releases counters, and so does
//! the exit.
//!
//! The counts and the expandable mappings each have a lock, and are never locked together.

mod counter;
mod handle;
mod expandable;
mod open;

pub use counter::{Counter, CounterSlot, settle};
pub use handle::{Chunks, StorageHandle};
pub use open::{TorchExport, open};
