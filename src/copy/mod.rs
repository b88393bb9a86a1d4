//! Every copy.

mod finish;
mod strides;
mod dense;
mod planner;
mod packed;
mod block;
mod relocate;
mod pointer;

pub use block::{BlockPlan, plan_blocks};
pub use dense::{Access, DenseBuffer};
pub use packed::{PackedValue, Payload, Piece};
pub use planner::{ALIGNMENT, Fit, Run};
pub use pointer::copy_of_pointer;
pub use relocate::relocate;
