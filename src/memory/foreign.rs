//! Exports GPU memory that another allocator in this process made.

use std::collections::BTreeMap;
use std::fmt::Display;
use std::ops::Range;
use std::sync::{Arc, Weak};

use cudarc::driver::sys::CUresult;

use super::segment::Mapping;
use super::{Part, Role, Segment, cache};
use crate::cuda::{Allocation, Allocator, Chunk, Gpu, Place, Scope, buffer_id, extent, ipc_handle};
use crate::os::Global;
use crate::wire::{Route, SegmentId};
use crate::{Error, Result};

/// Chunks of expandable segments by buffer id. Exporting one takes most of a millisecond.
#[derive(Default)]
struct ExportedChunks {
    parts: BTreeMap<u64, Weak<Part>>,
    runs: BTreeMap<Vec<u64>, SegmentId>,
}

static CHUNKS: Global<ExportedChunks> = Global::new();

pub(super) fn forget_trimmed() {
    let mut chunks = CHUNKS.lock();
    chunks.parts.retain(|_, part| part.strong_count() > 0);
    chunks.runs.retain(|_, id| cache::has(*id));
}

fn unshareable(what: impl Display) -> Error {
    error!(
        NotShareable,
        "this tensor is in {what}, which CUDA cannot pass to another process. Use \
         share(x, copy=True), or allocate it with cudashare.empty(...)."
    )
}

fn allocation_at(address: usize, gpu: &Gpu) -> Result<Allocation> {
    match Allocation::at(address)? {
        Some(allocation) if allocation.ordinal == gpu.ordinal => Ok(allocation),
        _ => bail!(
            NotShareable,
            "address {address:#x} is not memory of {gpu:?}. It was freed, its context was \
             destroyed, or the tensor names the wrong device."
        ),
    }
}

/// The segment around `range`. The caller keeps that memory allocated while peers use it.
pub fn export_foreign(gpu: &'static Gpu, range: &Range<usize>) -> Result<Arc<Segment>> {
    let known = buffer_id(range.start).and_then(|id| cache::get(legacy_id(id), false));
    let known = known.filter(|segment| segment.place == Place::Gpu(gpu));
    let segment = known.map_or_else(|| export_anew(gpu, range), Ok)?;
    if range.end > segment.range.end {
        let excess = range.end - segment.range.end;
        bail!(NotShareable, "this tensor reaches {excess} bytes past the end of its allocation");
    }
    Ok(segment)
}

fn foreign(gpu: &'static Gpu, id: SegmentId, route: Route, range: Range<usize>) -> Segment {
    let (role, place, parts) = (Role::Foreign, Place::Gpu(gpu), Vec::new());
    Segment { id, route, role, place, readonly: false, range, parts, mapping: Mapping::gpu(()) }
}

fn legacy_id(buffer_id: u64) -> SegmentId {
    Segment::own(Segment::LEGACY_SERIALS | buffer_id)
}

#[inline(never)]
fn export_anew(gpu: &'static Gpu, range: &Range<usize>) -> Result<Arc<Segment>> {
    let allocation = allocation_at(range.start, gpu)?;
    match allocation.allocator {
        Allocator::Legacy => export_legacy(gpu, range.start, legacy_id(allocation.buffer_id)),
        Allocator::Mapped => export_chunks(&gpu.enter()?, range),
        Allocator::Managed => Err(unshareable("managed memory")),
        Allocator::StreamOrdered => Err(unshareable("memory from cudaMallocAsync")),
    }
}

fn export_legacy(gpu: &'static Gpu, address: usize, id: SegmentId) -> Result<Arc<Segment>> {
    let scope = gpu.enter()?;
    let range = extent(&scope, address)?;
    let handle = ipc_handle(&scope, range.start).map_err(|failure| {
        match failure.is(CUresult::CUDA_ERROR_INVALID_VALUE) {
            true => unshareable("memory that was itself opened from an IPC handle"),
            false => failure.into(),
        }
    })?;
    Ok(cache::insert(foreign(gpu, id, Route::Ipc { handle, pid: std::process::id() }, range)))
}

/// One segment for the run of chunks that `range` touches.
fn export_chunks(scope: &Scope, range: &Range<usize>) -> Result<Arc<Segment>> {
    let (mut ids, mut extents, mut next) = (Vec::new(), Vec::new(), range.start);
    while next < range.end {
        ids.push(allocation_at(next, scope.gpu)?.buffer_id);
        let chunk = extent(scope, next)?;
        next = chunk.end;
        extents.push(chunk);
    }
    let known = CHUNKS.lock().runs.get(&ids).copied();
    if let Some(segment) = known.and_then(|id| cache::get(id, false)) {
        return Ok(segment);
    }
    let mut segment = foreign(scope.gpu, Segment::next_id(), Route::Vmm, extents[0].start..next);
    for (&id, chunk) in ids.iter().zip(extents) {
        let known = CHUNKS.lock().parts.get(&id).and_then(Weak::upgrade);
        let part = known.map_or_else(|| export_chunk(scope, chunk), Ok)?;
        CHUNKS.lock().parts.insert(id, Arc::downgrade(&part));
        segment.parts.push(part);
    }
    CHUNKS.lock().runs.insert(ids, segment.id);
    Ok(cache::insert(segment))
}

fn export_chunk(scope: &Scope, chunk: Range<usize>) -> Result<Arc<Part>> {
    let file =
        Chunk::at(scope, chunk.start).and_then(|chunk| chunk.export()).map_err(|failure| {
            unshareable(format_args!(
                "mapped memory that was not made for export ({failure}), such as an expandable \
             segment of torch before 2.5"
            ))
        })?;
    Ok(Arc::new(Part { file, size: chunk.len() }))
}
