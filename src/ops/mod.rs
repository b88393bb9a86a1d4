//! `torch.ops.cudashare`.

mod channels;
mod results;
pub mod operators;
