//! Every copy.

mod finish;
mod strides;
mod dense;
mod planner;
mod packed;
mod block;
mod relocate;

pub use block::{BlockPlan, plan_blocks};
pub use dense::{Access, DenseBuffer};
pub use packed::{PackedValue, Payload, Piece};
pub use planner::Fit;
pub use relocate::relocate;
