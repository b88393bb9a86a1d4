//! Share CUDA tensors between processes: no copy, correctly ordered, safe under crashes.
//!
//! The public interfaces are the Python package, the `torch.ops.cudashare` operators and the C
//! ABI in `cudashare.h`. The modules here are the core behind them, and may change in any release.
//! Each uses only those listed before it.

#[macro_use]
mod error;
mod status;

#[doc(hidden)]
pub mod os;

#[doc(hidden)]
pub mod cuda;

#[doc(hidden)]
pub mod manifest;

#[doc(hidden)]
pub mod memory;

#[doc(hidden)]
pub mod fence;

#[doc(hidden)]
pub mod peer;

#[doc(hidden)]
pub mod share;

#[doc(hidden)]
pub mod channel;

#[doc(hidden)]
pub mod stream;

#[doc(hidden)]
pub mod compat;

#[doc(hidden)]
pub mod libtorch;

#[cfg(feature = "cli")]
#[doc(hidden)]
pub mod cli;

mod ffi;

use error::Doing;
pub use error::{Error, Kind, Result};
