//! Every copy.

mod finish;
mod packed;
mod plan;
mod relocate;
mod strides;
mod dense;

pub use dense::{Access, DenseBuffer};
pub use finish::SharedKeepAlive;
pub use packed::{PackedValue, Payload, Piece};
pub use plan::plan;
pub use relocate::relocate;
