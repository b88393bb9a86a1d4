//! Gets back the memory that caches keep: ours, our readers', and torch's.

use std::sync::OnceLock;

use crate::Result;
use crate::lease::reaper;
use crate::memory::{self, Scratch};
use crate::os::Hooks;
use crate::owner::{Owner, recall_mappings};

/// Each gives the pool back the blocks that it keeps for later.
pub static SPARE_BLOCKS: Hooks<fn()> = Hooks::none();
/// Empties torch's cache of GPU memory. It may take the GIL.
pub static TORCH_CACHE: OnceLock<fn()> = OnceLock::new();

/// Frees this process's idle segments and mappings. It may take the GIL, and stall the process.
pub fn free_idle() {
    reaper::reap_now(&[]);
    SPARE_BLOCKS.all().for_each(|give_back| give_back());
    Owner::existing().inspect(|owner| owner.sweep_all());
    memory::trim(0);
    Scratch::free_spare();
}

/// Also has the readers drop their idle mappings of this process's memory.
pub fn empty_cache() -> Result<()> {
    free_idle();
    // The readers end their leases first, which may free more here.
    Owner::existing().map_or(Ok(()), |owner| recall_mappings(owner).map(|()| free_idle()))
}

/// What comes before a report that the GPU is full.
pub fn make_room_on_gpu() -> Result<()> {
    empty_cache().map(|()| TORCH_CACHE.get().into_iter().for_each(|empty| empty()))
}

/// The part of `empty_cache` that takes no GIL, for a caller inside a framework's allocator.
pub fn free_mappings() -> Result<()> {
    memory::trim(0);
    Owner::existing().map_or(Ok(()), recall_mappings)
}
