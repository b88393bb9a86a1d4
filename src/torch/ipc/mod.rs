//! The handles of torch's own sharing, which an unmodified torch exports with `_share_cuda_()`.

mod counter;
mod handle;
mod expandable;
mod open;

pub use counter::{Counter, CounterSlot, settle};
pub use handle::{Chunks, StorageHandle};
pub use open::{TorchExport, open};
