//! Reads an entry's body, wherever it lies.

use std::sync::Arc;

use super::mapping::{Fetch, map, slice};
use crate::Result;
use crate::cuda::Place;
use crate::memory::Segment;
use crate::wire::{Body, Label, Manifest, Route, SegmentRef};

/// All that an entry says.
pub struct Description {
    pub manifest: Manifest,
    pub label: Option<Label>,
    /// Where it lay, if it was too long for the entry.
    pub segment: Option<Arc<Segment>>,
}

impl Description {
    #[allow(unsafe_code)]
    pub fn read(mut body: Body, fetch: Fetch) -> Result<Self> {
        let mut segment = None;
        if let Body::Spilled { segment: id, offset, size, checksum } = body {
            let wanted = SegmentRef { id, route: Route::Host, readonly: false };
            let range = slice(
                segment.insert(map(&wanted, Place::Host, fetch)?),
                Place::Host,
                offset,
                size,
            )?;
            let mut bytes = vec![0u8; range.len()];
            // SAFETY: the range is mapped while `segment` lives. Only the copy is checked and read.
            unsafe { bytes.as_mut_ptr().copy_from(range.start as *const u8, range.len()) };
            if crc32fast::hash(&bytes) == checksum {
                body = Body::decode(&bytes)?;
            }
        }
        match body {
            Body::Inline(manifest) => Ok(Self { manifest, label: None, segment }),
            Body::Frame(manifest, label) => Ok(Self { manifest, label: Some(label), segment }),
            Body::Spilled { .. } => {
                bail!(Protocol, "the owner's description of this value is damaged. Share it again.")
            }
        }
    }
}
