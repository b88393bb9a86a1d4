//! What a binding tells the front end of the library whose tensors it takes and makes.

use crate::Result;
use crate::cuda::Gpu;
use crate::wire::{Layout, Tree};

/// The torch of this process, as a binding reaches it: through Python, or through the shim.
pub trait TorchRuntime: Sync {
    /// Refuses what this version cannot represent.
    fn accept(&self, tree: &Tree) -> Result<()>;

    /// Starts its CUDA for a GPU, or for its current one, and returns that GPU.
    fn prepare(&self, gpu: Option<&'static Gpu>) -> Result<&'static Gpu>;

    /// Whether it has started its CUDA, so that asking for its stream would start nothing.
    fn has_started(&self) -> Result<bool> {
        Ok(true)
    }
}

/// The kind of object that a call returns.
pub trait Format: Sync {
    /// Refuses what it cannot represent.
    fn accept(&self, tree: &Tree, on_gpu: &dyn Fn(&Layout) -> bool) -> Result<()>;
}
