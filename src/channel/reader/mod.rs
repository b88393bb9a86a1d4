//! The receiving end of channels.

mod cached;
mod connection;
mod frame;
mod options;
mod subscription;
mod sources;
mod state;
mod discovery;
mod reader;

pub use frame::{Completion, Frame};
pub use options::ReaderOptions;
pub use reader::Reader;
