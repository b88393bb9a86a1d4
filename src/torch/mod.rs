//! The libtorch that is loaded: its shim, its tensors, its current stream, and its own IPC handles.
//!
//! Nothing here links libtorch or needs Python. A process loads one shim and never unloads it. The
//! operators that the shim calls are `ops`, which hands their table down.
//!
//! Callers' threads call it, and a storage's deleter runs on any. Loading is one lock. It is
//! held while a shim is compiled, and the cache's file lock is taken under it. The pins have
//! another, as has the turn to move storages, and nothing is called under either.

mod find;
mod compile;
pub mod stream;
mod deleter;
mod data_ptr;
mod symbols;
mod allocator;
mod pin;
mod moving;
pub mod tables;
mod shim;
pub mod ipc;
mod tensor;

pub use compile::compile;
pub use deleter::release;
pub use find::{Libtorch, file_at, loaded_symbol};
pub use ipc::{StorageHandle, TorchExport};
pub use moving::{Movable, is_ours, share_memory, with_strangers};
pub use pin::Pin;
pub use shim::Shim;
pub use stream::Switch;
pub use tensor::{Described, TorchStorage, accept};
