//! Memory that we allocate for another allocator to manage, as `pool()` has torch do.
//!
//! It is shared like any other allocator's, so only its mappings are recorded here.

use std::collections::BTreeMap;
use std::ops::Range;

use crate::Result;
use crate::cuda::{Chunk, Gpu, PlainMemory, VmmMapping, VmmScope};
use crate::os::Global;

/// Its addresses, and what frees it.
type Lent = (Range<usize>, Box<dyn Send>);

static LENT: Global<BTreeMap<usize, Lent>> = Global::new();

pub fn lend(gpu: &'static Gpu, size: usize) -> Result<usize> {
    let (scope, size) = (VmmScope::new(gpu)?, size.min(1 << 62));
    let lent: Lent = match Chunk::create(&scope, size)? {
        Some(chunk) => VmmMapping::new(&scope, &[chunk], true)
            .map(|it| (it.range.clone(), Box::new(it) as _))?,
        None => {
            PlainMemory::new(&gpu.enter()?, size).map(|it| (it.range.clone(), Box::new(it) as _))?
        }
    };
    let address = lent.0.start;
    LENT.lock().insert(address, lent);
    Ok(address)
}

/// Like `cudaFree`, on which torch relies here, it first waits for all of the GPU's work.
pub fn take_back(gpu: &'static Gpu, address: usize) -> Result<()> {
    let mapping = LENT.lock().remove(&address);
    mapping.map_or(Ok(()), |_unmapped_afterwards| gpu.enter()?.synchronize())
}

pub fn has(range: &Range<usize>) -> bool {
    let lent = LENT.lock();
    lent.range(..=range.start).next_back().is_some_and(|(_, found)| range.end <= found.0.end)
}
