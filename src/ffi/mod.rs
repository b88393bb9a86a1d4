//! The C ABI and the Python binding. They translate types and errors, and decide nothing.

mod c;
#[cfg(feature = "python")]
mod python;
