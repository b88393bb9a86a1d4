//! One segment, as this process has it mapped.

use std::ops::Range;
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering};

use super::parts::PartSource;
use super::window::Window;
use super::{Part, Unmapped, own_id};
use crate::Result;
use crate::cuda::{Place, Registration, Scope};
use crate::os::{Mmap, Mutex};
use crate::wire::{Route, SegmentId};

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Role {
    /// Made by our pool.
    Pooled,
    /// Another allocator's, in this process. Only a tensor's storage keeps it alive.
    Foreign,
    /// A mapping of what a peer sent.
    Imported,
    /// A keeper's. It is a descriptor alone, so its place and range mean nothing.
    Kept,
}

/// What unmaps a segment on drop.
pub(super) enum Mapping {
    Host(Arc<Mmap>, Mutex<Option<Registration>>),
    Gpu {
        _owned: Box<dyn Send + Sync>,
        source: Option<PartSource>,
    },
    /// It is never pinned, since the driver would go on reading the earlier pages.
    Window(Mutex<Window>),
}

impl Mapping {
    pub fn host(map: Mmap) -> (Range<usize>, Self) {
        (map.address()..map.address() + map.size(), Self::Host(Arc::new(map), Mutex::default()))
    }

    pub fn gpu(owned: impl Send + Sync + 'static) -> Self {
        Self::chunks(owned, None)
    }

    pub fn chunks(owned: impl Send + Sync + 'static, source: Option<PartSource>) -> Self {
        Self::Gpu { _owned: Box::new(owned), source }
    }
}

pub struct Segment {
    pub id: SegmentId,
    pub route: Route,
    pub role: Role,
    pub place: Place,
    pub readonly: bool,
    /// Its addresses in this process.
    pub range: Range<usize>,
    /// Kept even by a reader, since imported memory cannot be exported again. Another allocator's
    /// chunks may have a `source` instead.
    pub parts: Vec<Arc<Part>>,
    pub(super) mapping: Mapping,
}

impl Segment {
    /// Serial numbers from here up are a legacy allocation's buffer id plus this.
    pub(super) const LEGACY_SERIALS: u64 = 1 << 63;
    /// Set in the serial number of a run of another allocator's chunks.
    pub(super) const CHUNK_SERIALS: u64 = 1 << 62;

    pub(super) fn own(serial: u64) -> SegmentId {
        SegmentId { owner: own_id(), serial }
    }

    pub(super) fn next_id() -> SegmentId {
        static NEXT: AtomicU64 = AtomicU64::new(0);
        // Relaxed: only uniqueness matters.
        Self::own(NEXT.fetch_add(1, Ordering::Relaxed))
    }

    pub fn is_own(&self) -> bool {
        self.role != Role::Imported
    }

    /// Whether other memory may come to lie at its addresses.
    pub fn is_window(&self) -> bool {
        matches!(self.mapping, Mapping::Window(_))
    }

    /// Maps a segment like the one that this window was made for. No GPU work uses the window.
    pub fn show(&self, next: &Unmapped) -> Result<()> {
        let Mapping::Window(window) = &self.mapping else { unreachable!("it is a window") };
        assert!((self.place, self.range.len()) == (next.place, next.shown.len()));
        window.lock().show(next)
    }

    /// Set where its parts were not kept.
    pub fn source(&self) -> Option<&PartSource> {
        if let Mapping::Gpu { source, .. } = &self.mapping { source.as_ref() } else { None }
    }

    /// Registers CPU memory with the driver, once, so that copies need not wait for the GPU. Where
    /// the driver cannot, or the mapping is read-only, they are from pageable memory, and do wait.
    pub fn pin(&self, scope: &Scope) -> Result<()> {
        if let Mapping::Host(map, registration) = &self.mapping
            && !self.readonly
            && let slot @ None = &mut *registration.lock()
        {
            *slot = Registration::new(scope, Arc::clone(map))?;
        }
        Ok(())
    }

    pub(super) fn is_pinned(&self) -> bool {
        matches!(&self.mapping, Mapping::Host(_, registration) if registration.lock().is_some())
    }

    /// The addresses of `size` bytes at `offset`, if they lie within the segment.
    pub fn slice(&self, offset: u64, size: u64) -> Option<Range<usize>> {
        let start = self.range.start.checked_add(offset as usize)?;
        let end = start.checked_add(size as usize)?;
        (end <= self.range.end).then_some(start..end)
    }
}
