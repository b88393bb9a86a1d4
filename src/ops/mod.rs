//! `torch.ops.cudashare`, behind the shim that registers them.
//!
//! Every operator is ordered on torch's current stream. An operator names its channel and keeps no
//! handle, so this owns the readers that they have opened. Those last until `close` or the
//! process's end.
//!
//! Any of torch's threads may call it, with or without the GIL. The list of readers is the one
//! lock, and is not held while a reader is opened, used or closed.

mod results;
mod channels;
mod operators;

pub use operators::{LoadedTorch, share_memory, shim};
