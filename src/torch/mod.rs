//! The dispatcher: finds the libtorch that is loaded, and picks and loads its shim.

mod find;
mod compile;
pub mod stream;
pub mod tables;
mod shim;
pub mod ipc;
mod tensor;

pub use compile::compile;
pub use find::{Libtorch, loaded_symbol};
pub use shim::Shim;
pub use tensor::{Described, TorchStorage, accept};
