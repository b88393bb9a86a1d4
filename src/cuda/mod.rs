//! The CUDA driver, found at run time: raw calls, then types that undo them on drop.

mod device;
mod driver;
mod ipc_event;
pub mod memory;
mod rows;
mod stream;
pub mod vmm;

pub use device::{Gpu, Place, Scope, Uuid, spell_uuid};
pub use driver::{Failure, driver_version, is_absent};
pub use ipc_event::IpcEvent;
pub use rows::MAX_PITCH;
pub use stream::{Address, DeviceWord, Event, Stream};
