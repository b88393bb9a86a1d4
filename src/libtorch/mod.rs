//! The dispatcher: finds the libtorch that is loaded, and picks and loads its shim.

mod channels;
mod compile;
mod find;
mod operators;
mod results;
mod shim;
pub mod stream;
mod tables;
mod tensor;

pub use compile::compile;
pub use find::{Libtorch, loaded_symbol};
pub use shim::Shim;
pub use tensor::{Described, TorchStorage, accept, refusal};
