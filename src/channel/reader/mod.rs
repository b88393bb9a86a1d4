//! The receiving end of channels.

mod cached;
mod connection;
mod frame;
mod discovery;
mod reader;
mod sources;
mod subscription;

pub use frame::{Completion, Frame};
pub use reader::{Reader, ReaderOptions};
