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

fn damaged() -> crate::Error {
    error!(Protocol, "the owner's description of this value is damaged. Share it again.")
}

/// A copy of the body that this one points to, if it does, and the segment that it lay in.
#[allow(unsafe_code)]
#[inline]
fn unspill(body: &Body, fetch: Fetch) -> Result<Option<(Vec<u8>, Arc<Segment>)>> {
    let &Body::Spilled { segment: id, offset, size, checksum } = body else { return Ok(None) };
    let wanted = SegmentRef { id, route: Route::Host, readonly: false };
    let segment = map(&wanted, (Place::Host, Place::Host), fetch)?;
    let range = slice(&segment, Place::Host, offset, size)?;
    let mut bytes = room::list::<u8>(range.len())?;
    // SAFETY: the range is mapped while `segment` lives. Only the copy is checked and read.
    unsafe {
        bytes.as_mut_ptr().copy_from(range.start as *const u8, range.len());
        bytes.set_len(range.len());
    }
    if crc32fast::hash(&bytes) == checksum { Ok(Some((bytes, segment))) } else { Err(damaged()) }
}

impl Description {
    /// It fails unless there is memory to open the value too, since nothing is spent yet.
    pub fn read(bytes: &[u8], fetch: Fetch) -> Result<Self> {
        let ((mut body, mut notes), mut segment) = (Body::decode_with_notes(bytes)?, None);
        if let Some((bytes, found)) = unspill(&body, fetch)? {
            ((body, notes), segment) = (Body::decode_with_notes(&bytes)?, Some(found));
        }
        let (manifest, label) = match body {
            Body::Inline(manifest) => (manifest, None),
            Body::Frame(manifest, label) => (manifest, Some(label)),
            Body::Spilled { .. } => return Err(damaged()),
        };
        if segment.is_some() {
            let meta = label.as_ref().and_then(|label| label.meta.as_deref());
            room::ensure(manifest.room() + meta.map_or(0, Tree::room))?;
        }
        Ok(Self { manifest, label, notes, segment })
    }

    /// The whole of an entry's body, for `read_whole`.
    pub fn whole(bytes: &[u8], fetch: Fetch) -> Result<Vec<u8>> {
        Ok(unspill(&Body::decode(bytes)?, fetch)?.map_or_else(|| bytes.into(), |(whole, _)| whole))
    }

    pub fn read_whole(bytes: &[u8]) -> Result<Self> {
        let whole = Self::read(bytes, &|_| Err(damaged()))?;
        room::ensure(whole.manifest.room()).map(|()| whole)
    }
}
