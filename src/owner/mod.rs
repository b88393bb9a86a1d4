//! What others hold of this process.

mod exports;
mod owner;

pub use exports::{Export, Exports, GRACE, Standing};
pub use owner::Owner;
