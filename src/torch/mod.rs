//! The dispatcher: finds the libtorch that is loaded, and picks and loads its shim.

mod find;
mod compile;
pub mod stream;
pub mod tables;
mod shim;
pub mod ipc;
mod tensor;

pub use compile::compile;
pub use find::{Libtorch, file_at, loaded_symbol};
pub use ipc::{StorageHandle, TorchExport};
pub use shim::Shim;
pub use stream::Switch;
pub use tensor::{Described, TorchStorage, accept};
