//! Our own memory: `vmm` segments on a GPU, `host` segments otherwise.
//!
//! Small blocks share a segment, since each costs a descriptor and at least 2 MiB.

use std::collections::BTreeMap;
use std::ops::Range;
use std::sync::Arc;

use super::segment::Mapping;
use super::{Part, Role, Segment, cache};
use crate::Result;
use crate::cuda::{Chunk, Place, VmmMapping, vmm};
use crate::os::{Global, Mmap, pages};
use crate::wire::{Route, SegmentId};

const SMALLEST_BLOCK: usize = 512;
const SEGMENT_STEP: usize = 2 << 20;
const MAX_BLOCK: usize = 1 << 46;

/// Free blocks by ordinal and size, the latest last, so that spare segments fall idle.
type FreeLists = BTreeMap<(i32, usize), Vec<(SegmentId, usize)>>;
static FREE: Global<FreeLists> = Global::new();

pub(super) fn forget_trimmed() {
    FREE.lock().retain(|_, blocks| {
        blocks.retain(|&(id, _)| cache::has(id));
        !blocks.is_empty()
    });
}

/// Part of a pooled segment. Dropping it frees it at once, so GPU work on it must have finished.
pub struct PoolBlock {
    pub segment: Arc<Segment>,
    pub offset: usize,
    size: usize,
}

/// Refuses a size that rounding up could overflow.
pub(super) fn possible(size: usize) -> Result<usize> {
    if size >= MAX_BLOCK {
        bail!(InvalidArgument, "{size} bytes is more memory than any machine has");
    }
    Ok(size)
}

fn block_size(size: usize) -> usize {
    match size.min(MAX_BLOCK) {
        small if small <= SEGMENT_STEP / 2 => small.next_power_of_two().max(SMALLEST_BLOCK),
        large => large.next_multiple_of(SEGMENT_STEP),
    }
}

impl PoolBlock {
    /// A free block of at least `size` bytes and not much more, if there is one.
    pub fn reuse(place: Place, size: usize) -> Option<Self> {
        let (ordinal, least) = (place.ordinal(), block_size(size));
        let mut lists = FREE.lock();
        let mut fitting = lists.range_mut((ordinal, least)..=(ordinal, least + least / 4));
        fitting.find_map(|(&(_, size), blocks)| {
            std::iter::from_fn(|| blocks.pop()).find_map(|(id, offset)| {
                cache::get(id, false).map(|segment| Self { segment, offset, size })
            })
        })
    }

    /// A block of a new segment, which has room for `count` at least.
    pub fn create(place: Place, size: usize, count: usize) -> Result<Self> {
        let size = block_size(possible(size)?);
        let segment = create_segment(place, (size * count).next_multiple_of(SEGMENT_STEP))?;
        let segment = cache::insert(segment);
        let others = (1..segment.range.len() / size).rev().map(|n| (segment.id, n * size));
        FREE.lock().entry((place.ordinal(), size)).or_default().extend(others);
        Ok(Self { segment, offset: 0, size })
    }

    pub fn size(&self) -> usize {
        self.size
    }

    pub fn addresses(&self, offsets: Range<usize>) -> Range<usize> {
        self.address() + offsets.start..self.address() + offsets.end
    }

    pub fn address(&self) -> usize {
        self.segment.range.start + self.offset
    }
}

impl Drop for PoolBlock {
    fn drop(&mut self) {
        let key = (self.segment.place.ordinal(), self.size);
        FREE.lock().entry(key).or_default().push((self.segment.id, self.offset));
    }
}

fn create_segment(place: Place, size: usize) -> Result<Segment> {
    let (route, file, (range, mapping)) = match place {
        Place::Host => {
            let file = pages::create("cudashare-segment", size)?;
            let map = Mmap::new(&file, 0, size, true)?;
            (Route::Host, file, Mapping::host(map))
        }
        Place::Gpu(gpu) => {
            let scope = gpu.enter()?;
            let size = size.next_multiple_of(vmm::granularity(&scope)?);
            let chunk = Chunk::create(&scope, size)?;
            let file = chunk.export()?;
            let map = VmmMapping::new(&scope, &[(chunk, size)], true)?;
            (Route::Vmm, file, (map.range.clone(), Mapping::gpu(map)))
        }
    };
    Ok(Segment {
        id: Segment::next_id(),
        route,
        role: Role::Pooled,
        place,
        readonly: false,
        parts: vec![Arc::new(Part { file, size: range.len() })],
        range,
        mapping,
    })
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_block_holds_its_size_and_small_ones_tile_a_segment() {
        for size in [0, 1, 512, 513, 1 << 20, (1 << 20) + 1, (2 << 20) + 1, 5 << 30] {
            let block = block_size(size);
            assert!(block >= size && block < (2 * size).max(SMALLEST_BLOCK + 1));
            assert!(SEGMENT_STEP.is_multiple_of(block) || block.is_multiple_of(SEGMENT_STEP));
        }
    }
}
