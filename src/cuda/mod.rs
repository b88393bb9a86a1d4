//! The CUDA driver, found at run time: raw calls, then types that undo them on drop.

mod driver;
mod device;
mod stream;
pub mod memory;
mod rows;
pub mod vmm;

pub use device::{Gpu, Place, Scope, Uuid, spell_uuid};
pub use driver::{Failure, driver_version, is_absent};
pub use memory::{
    Allocation, Allocator, IpcHandle, IpcMapping, Registration, allocate_for_good, buffer_id,
    extent, ipc_handle,
};
pub use rows::MAX_PITCH;
pub use stream::{Address, DeviceWord, Event, Stream};
pub use vmm::{Chunk, VmmMapping};
