//! What others hold of this process.

mod exports;
mod owner;

pub use exports::{Export, GRACE, Standing};
pub use owner::Owner;
