//! The C ABI, over `api`, and the Python binding, over `frontend`. They translate types and errors.
//!
//! No panic crosses either boundary.

mod c;
#[cfg(feature = "python")]
mod python;
