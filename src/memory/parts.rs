//! A segment's descriptors, and how they are had where there are too many to keep.
//!
//! Torch's expandable segments have one chunk for each 20 MiB, and a mapping needs no descriptor
//! once it is made. So a process keeps only a few. For the others it has a [`PartSource`], and they
//! travel in small batches that are closed as soon as they are sent or mapped.

use std::cell::Cell;
use std::ops::Range;
use std::sync::Arc;

use crate::cuda::{Chunk, Gpu, HandleTypes, Scope, buffer_id};
use crate::os::{Deadline, Fd, PerProcess};
use crate::wire::{Cause, PeerId, SegmentId};
use crate::{Error, Result};

/// So many are kept in all. With them a reader can pass memory on after its owner's death.
const KEPT: usize = 32;
const BATCH: usize = 16;

/// A descriptor for some of a segment's bytes.
pub struct Part {
    pub file: Fd,
    pub size: usize,
}

/// Some of a segment's parts, and how many it has.
pub struct Batch {
    pub parts: Vec<Part>,
    pub total: usize,
}

/// Asks a peer for a segment's parts, from that number on.
pub type AskPeer = fn(PeerId, SegmentId, usize, Deadline) -> Result<Batch>;

/// A share of the descriptors that may be kept.
pub(super) struct Allowance {
    _shares: Vec<Arc<()>>,
}

impl Allowance {
    pub fn take(count: usize) -> Option<Self> {
        static TAKEN: PerProcess<Arc<()>> = PerProcess::new();
        let taken = TAKEN.get_or(Arc::default);
        let shares = (count <= KEPT).then(|| vec![Arc::clone(taken); count])?;
        (Arc::strong_count(taken) <= KEPT + 1).then_some(Self { _shares: shares })
    }
}

/// Where a segment's descriptors can be had again.
pub enum PartSource {
    /// The driver, for our own chunks with these buffer ids and addresses.
    Driver(&'static Gpu, Vec<(u64, Range<usize>)>),
    /// Its first owner, since imported memory cannot be exported again.
    Owner(AskPeer),
}

impl PartSource {
    /// It calls the driver, or waits for a peer.
    pub fn batch(&self, segment: SegmentId, first: usize, deadline: Deadline) -> Result<Batch> {
        let (gpu, chunks) = match self {
            Self::Driver(gpu, chunks) => (gpu, chunks),
            Self::Owner(ask) => return ask(segment.owner, segment, first, deadline),
        };
        let scope = gpu.enter()?;
        let export = |(id, chunk): &(u64, Range<usize>)| {
            let part = export(&scope, chunk).map_err(|refusal| refusal.error)?;
            if buffer_id(chunk.start) != Some(*id) {
                bail!(NotFound, "that memory has been freed");
            }
            Ok(part)
        };
        let parts = chunks.iter().skip(first).take(BATCH).map(export).collect::<Result<_>>()?;
        Ok(Batch { parts, total: chunks.len() })
    }
}

/// A descriptor for a chunk that another allocator has mapped there.
pub(super) fn export(scope: &Scope, addresses: &Range<usize>) -> Result<Part, ExportError> {
    let chunk = Chunk::at(scope, addresses.start);
    let failure = match chunk.as_ref().map_err(|&failure| failure).and_then(Chunk::export) {
        Ok(file) => return Ok(Part { file, size: addresses.len() }),
        Err(failure) if failure.lacks_descriptors() => return Err(failure.into()),
        Err(failure) => failure,
    };
    let (cause, what) = match chunk.and_then(|chunk| chunk.handle_types()) {
        Ok(HandleTypes::Fabric) => {
            return Err(ExportError {
                cause: Some(Cause::Fabric),
                error: error!(
                    NotShareable,
                    "this tensor is in memory that was made for fabric handles, and cudashare passes memory \
             by descriptors. Torch makes its expandable segments so wherever it finds an IMEX \
             channel, as on multi-node NVLink systems. Use share(x, copy=True), allocate it with \
             cudashare.empty(...) or in cudashare.pool(), or set expandable_segments:False."
                ),
            });
        }
        Ok(HandleTypes::None) => (
            Cause::NotForExport,
            "mapped memory that was imported from another process or was not made for export, such \
             as an expandable segment of torch before 2.5 or under \
             TORCH_CUDA_EXPANDABLE_SEGMENTS_IPC=0",
        ),
        Ok(HandleTypes::Descriptor) => {
            (Cause::Imported, "memory that was itself imported from another process")
        }
        Err(_) => (Cause::NotForExport, "mapped memory of an unknown kind"),
    };
    Err(unshareable(cause, format_args!("{what} ({failure})")))
}

/// Why memory was not exported.
pub struct ExportError {
    /// Set where the memory is sound, and a copy of it can be shared.
    pub cause: Option<Cause>,
    pub error: Error,
}

impl<E: Into<Error>> From<E> for ExportError {
    fn from(error: E) -> Self {
        Self { cause: None, error: error.into() }
    }
}

pub(super) fn unshareable(cause: Cause, what: impl std::fmt::Display) -> ExportError {
    let error = error!(
        NotShareable,
        "this tensor is in {what}, which CUDA cannot pass to another process. Use \
         share(x, copy=True), or allocate it with cudashare.empty(...)."
    );
    ExportError { cause: Some(cause), error }
}

/// How to go on, after the first batch of a segment has been fetched from a peer.
#[derive(Clone, Copy)]
pub struct Remainder {
    pub peer: PeerId,
    pub total: usize,
    pub deadline: Deadline,
    pub ask: AskPeer,
}

thread_local!(static REMAINDER: Cell<Option<Remainder>> = const { Cell::new(None) });

impl Remainder {
    /// Leaves it for the `import` whose `fetch` this thread is in.
    pub fn leave(self) {
        REMAINDER.set(Some(self));
    }

    pub(super) fn left_by<T>(fetch: impl FnOnce() -> T) -> (T, Option<Self>) {
        REMAINDER.set(None);
        (fetch(), REMAINDER.take())
    }
}
