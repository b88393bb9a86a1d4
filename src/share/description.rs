//! Reads an entry's body, wherever it lies.

use std::sync::Arc;

use super::mapping::{Fetch, map, slice};
use crate::cuda::Place;
use crate::memory::Segment;
use crate::wire::{Body, Label, Manifest, Route, SegmentRef};
use crate::{Error, Result};

/// All that an entry says.
pub struct Description {
    pub manifest: Manifest,
    pub label: Option<Label>,
    /// Where it lay, if it was too long for the entry.
    pub segment: Option<Arc<Segment>>,
}

impl Description {
    fn of(body: Body, segment: Option<Arc<Segment>>) -> Result<Self> {
        match body {
            Body::Inline(manifest) => Ok(Self { manifest, label: None, segment }),
            Body::Frame(manifest, label) => Ok(Self { manifest, label: Some(label), segment }),
            Body::Spilled { .. } => Err(damaged()),
        }
    }

    #[allow(unsafe_code)]
    pub fn read(body: Body, fetch: Fetch) -> Result<Self> {
        let Body::Spilled { segment: id, offset, size, checksum } = body else {
            return Self::of(body, None);
        };
        let wanted = SegmentRef { id, route: Route::Host, readonly: false };
        let segment = map(&wanted, Place::Host, fetch)?;
        let range = slice(&segment, Place::Host, offset, size)?;
        let mut bytes = vec![0; range.len()];
        // SAFETY: the range is mapped while `segment` lives. Only the copy is checked and read.
        unsafe {
            std::ptr::copy_nonoverlapping(range.start as *const u8, bytes.as_mut_ptr(), range.len())
        };
        if crc32fast::hash(&bytes) != checksum {
            return Err(damaged());
        }
        Self::of(Body::decode(&bytes)?, Some(segment))
    }
}

fn damaged() -> Error {
    error!(Protocol, "the owner's description of this value is damaged. Share it again.")
}
