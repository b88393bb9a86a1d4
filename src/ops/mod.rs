//! `torch.ops.cudashare`.

mod results;
mod channels;
mod operators;

pub use operators::{LoadedTorch, shim};
