//! The rules of a call.

mod framework;
mod stream;
mod call_streams;
mod memory;
mod shared_stream;
mod target;
mod reader;
mod tree;
mod copies;
mod writer;

pub use crate::channel::{Completion, DEFAULT_DEPTH, Frame, ReaderOptions};
pub use crate::copy::{Access, DenseBuffer, Payload};
pub use crate::lease::{KeepAlive, SharedKeepAlive};
pub use crate::share::{
    ShareOptions, TIME_TO_APPEAR, revoke, stats, unpublish, wait_opened, wait_published,
    wait_released,
};

pub use copies::{IncomingCopy, LentBuffer, Neighbourhood, OutgoingCopy, copy_of};
pub use framework::{Format, TorchRuntime};
pub use memory::TensorMemory;
pub use reader::Reader;
pub use shared_stream::{Block, SharedStream};
pub use stream::StreamChoice;
pub use target::Target;
pub use tree::{ValueBuilder, rebuild};
pub use writer::{Loan, Writer, end_worker};
