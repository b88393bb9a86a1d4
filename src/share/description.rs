//! Reads an entry's body, wherever it lies.

use std::sync::Arc;

use super::mapping::{Fetch, map, slice};
use crate::Result;
use crate::cuda::Place;
use crate::memory::Segment;
use crate::os::room;
use crate::wire::{Body, Label, Manifest, Notes, Route, SegmentRef, Tree};

/// All that an entry says.
pub struct Description {
    pub manifest: Manifest,
    pub label: Option<Label>,
    pub notes: Notes,
    /// Where it lay, if it was too long for the entry.
    pub segment: Option<Arc<Segment>>,
}

impl Description {
    /// It fails unless there is memory to open the value too, since nothing is spent yet.
    #[allow(unsafe_code)]
    pub fn read(bytes: &[u8], fetch: Fetch) -> Result<Self> {
        let ((mut body, mut notes), mut segment) = (Body::decode_with_notes(bytes)?, None);
        if let Body::Spilled { segment: id, offset, size, checksum } = body {
            let wanted = SegmentRef { id, route: Route::Host, readonly: false };
            let range = slice(
                segment.insert(map(&wanted, (Place::Host, Place::Host), fetch)?),
                Place::Host,
                offset,
                size,
            )?;
            let mut bytes = room::list::<u8>(range.len())?;
            // SAFETY: the range is mapped while `segment` lives. Only the copy is checked and read.
            unsafe {
                bytes.as_mut_ptr().copy_from(range.start as *const u8, range.len());
                bytes.set_len(range.len());
            }
            if crc32fast::hash(&bytes) == checksum {
                (body, notes) = Body::decode_with_notes(&bytes)?;
            }
        }
        let (manifest, label) = match body {
            Body::Inline(manifest) => (manifest, None),
            Body::Frame(manifest, label) => (manifest, Some(label)),
            Body::Spilled { .. } => {
                bail!(Protocol, "the owner's description of this value is damaged. Share it again.")
            }
        };
        if segment.is_some() {
            let meta = label.as_ref().and_then(|label| label.meta.as_deref());
            room::ensure(manifest.room() + meta.map_or(0, Tree::room))?;
        }
        Ok(Self { manifest, label, notes, segment })
    }
}
