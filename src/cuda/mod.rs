//! The CUDA driver, found at run time: raw calls, then types that undo them on drop.

mod driver;
mod device;
mod stream;
pub mod memory;
mod ipc_event;
mod rows;
pub mod vmm;

pub use device::{Gpu, Place, Scope, Uuid, spell_uuid};
pub use driver::{Failure, driver_version, is_absent};
pub use ipc_event::IpcEvent;
pub use rows::MAX_PITCH;
pub use stream::{Address, DeviceWord, Event, Stream};
