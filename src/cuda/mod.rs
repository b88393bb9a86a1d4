//! The CUDA driver, found at run time: raw calls, then types that undo them on drop.

mod device;
mod driver;
pub mod memory;
mod stream;
pub mod vmm;

pub use device::{Gpu, Place, Scope, Uuid};
pub use driver::{Failure, driver_version, is_absent};
pub use stream::{DeviceWord, Event, Stream};
