//! Maps the segments that a manifest names, and checks what it says of them.

use std::ops::Range;
use std::sync::Arc;

use super::describe;
use crate::Result;
use crate::cuda::Place;
use crate::memory::{Part, Segment, cache, import};
use crate::os::{debug, log};
use crate::wire::{SegmentId, SegmentRef};

/// Gets the descriptors of a segment that is not mapped yet.
pub type Fetch<'a> = &'a dyn Fn(SegmentId) -> Result<Vec<Part>>;

/// `places` are where it lies, and what will work on it.
pub fn map(wanted: &SegmentRef, places: (Place, Place), fetch: Fetch) -> Result<Arc<Segment>> {
    if log::is_on() && cache::get(wanted.id, wanted.readonly).is_none() {
        debug!("maps a segment of process {} by {}", wanted.id.owner, describe(&wanted.route));
    }
    import(wanted, places, || fetch(wanted.id))
}

/// Checks what the owner claims against the segment as it really is.
pub fn slice(segment: &Segment, place: Place, offset: u64, size: u64) -> Result<Range<usize>> {
    segment.slice(offset, size).filter(|_| segment.place == place).ok_or_else(|| {
        error!(
            Protocol,
            "the owner describes {size} bytes at offset {offset} of a segment that has {}, or \
             that is on another device. That process is faulty.",
            segment.range.len()
        )
    })
}
