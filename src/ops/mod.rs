//! `torch.ops.cudashare`.

mod channels;
mod results;
mod operators;

pub use operators::shim;
