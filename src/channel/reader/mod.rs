//! The receiving end of channels.

mod cached;
mod frame;
mod options;
mod connection;
mod subscription;
mod sources;
mod state;
mod discovery;
mod reader;

pub use frame::{Completion, Frame};
pub use options::ReaderOptions;
pub use reader::Reader;
