//! VMM memory that we allocate for another allocator to manage, as `pool()` has torch do.
//!
//! It is shared like any other mapped memory, so only its mappings are recorded here.

use std::collections::BTreeMap;
use std::ops::Range;

use crate::Result;
use crate::cuda::{Chunk, Gpu, VmmMapping, vmm};
use crate::os::Global;

static LENT: Global<BTreeMap<usize, VmmMapping>> = Global::new();

pub fn lend(gpu: &'static Gpu, size: usize) -> Result<usize> {
    let scope = gpu.enter()?;
    let size = size.min(1 << 62).next_multiple_of(vmm::granularity(&scope)?);
    let mapping = VmmMapping::new(&scope, &[(Chunk::create(&scope, size)?, size)], true)?;
    let address = mapping.range.start;
    LENT.lock().insert(address, mapping);
    Ok(address)
}

/// Like `cudaFree`, on which torch relies here, it first waits for all of the GPU's work.
pub fn take_back(gpu: &'static Gpu, address: usize) -> Result<()> {
    let mapping = LENT.lock().remove(&address);
    mapping.map_or(Ok(()), |_unmapped_afterwards| gpu.enter()?.synchronize())
}

pub fn has(range: &Range<usize>) -> bool {
    let lent = LENT.lock();
    lent.range(..=range.start).next_back().is_some_and(|(_, found)| range.end <= found.range.end)
}
