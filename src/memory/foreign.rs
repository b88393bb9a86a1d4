//! Exports GPU memory that another allocator in this process made.

use std::collections::{BTreeMap, BTreeSet};
use std::ops::Range;
use std::sync::{Arc, Weak};

use cudarc::driver::sys::CUresult;

use super::parts::{self, Allowance, ExportError, PartSource, unshareable};
use super::segment::Mapping;
use super::{Part, Role, Segment, cache};
use crate::cuda::{
    Allocation, Allocator, Capability, Gpu, Place, Scope, buffer_id, extent, ipc_handle,
    reservation,
};
use crate::os::Global;
use crate::wire::{Cause, Route, SegmentId};
use crate::{Error, Kind, Result};

/// Chunks of expandable segments by buffer id. Exporting one takes most of a millisecond.
#[derive(Default)]
struct ExportedChunks {
    parts: BTreeMap<u64, Weak<Part>>,
    runs: BTreeMap<Vec<u64>, SegmentId>,
    /// Reservations of which a chunk has been exported lately.
    tried: BTreeSet<u64>,
}

type Exported = Result<Arc<Segment>, ExportError>;

static CHUNKS: Global<ExportedChunks> = Global::new();

pub(super) fn forget_trimmed() {
    let mut chunks = CHUNKS.lock();
    chunks.parts.retain(|_, part| part.strong_count() > 0);
    chunks.runs.retain(|_, id| cache::has(*id));
    chunks.tried.clear();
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
pub fn export_foreign(gpu: &'static Gpu, range: &Range<usize>) -> Exported {
    let known = buffer_id(range.start).and_then(|id| cache::get(legacy_id(id), false));
    let known = known.filter(|segment| segment.place == Place::Gpu(gpu));
    let segment = known.map_or_else(|| export_anew(gpu, range), Ok)?;
    if range.end > segment.range.end {
        let excess = range.end - segment.range.end;
        Err(error!(
            NotShareable,
            "this tensor reaches {excess} bytes past the end of its allocation"
        ))?;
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
fn export_anew(gpu: &'static Gpu, range: &Range<usize>) -> Exported {
    let allocation = allocation_at(range.start, gpu)?;
    match allocation.allocator {
        Allocator::Legacy => export_legacy(gpu, range.start, legacy_id(allocation.buffer_id)),
        Allocator::Mapped if !gpu.has(Capability::Vmm) => Err(lacking(gpu, Capability::Vmm)),
        Allocator::Mapped => export_chunks(&gpu.enter()?, range),
        Allocator::Managed => Err(unshareable(Cause::Managed, "managed memory")),
        Allocator::StreamOrdered => {
            Err(unshareable(Cause::StreamOrdered, "memory from cudaMallocAsync"))
        }
    }
}

fn lacking(gpu: &Gpu, capability: Capability) -> ExportError {
    let remedy = "Leave `copy` out, or allocate it with cudashare.empty(...).";
    let error = gpu.lacking(capability, "share this tensor in place").and(remedy);
    ExportError { cause: Some(Cause::Driver), error: Error { kind: Kind::NotShareable, ..error } }
}

fn export_legacy(gpu: &'static Gpu, address: usize, id: SegmentId) -> Exported {
    let scope = gpu.enter()?;
    let range = extent(&scope, address)?;
    let handle = ipc_handle(&scope, range.start, false).map_err(|failure| {
        match failure.is(CUresult::CUDA_ERROR_INVALID_VALUE) {
            true => {
                unshareable(Cause::Imported, "memory that was itself opened from an IPC handle")
            }
            false => failure.into(),
        }
    })?;
    let handle = handle.ok_or_else(|| match gpu.has(Capability::LegacyIpc) {
        true => unshareable(Cause::NotForExport, "memory that has no legacy IPC handle"),
        false => lacking(gpu, Capability::LegacyIpc),
    })?;
    Ok(cache::insert(foreign(gpu, id, Route::Ipc { handle, pid: std::process::id() }, range)))
}

/// One segment for the run of chunks that `range` touches.
fn export_chunks(scope: &Scope, range: &Range<usize>) -> Exported {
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
    let id = Segment::own(Segment::CHUNK_SERIALS | Segment::next_id().serial);
    let mut segment = foreign(scope.gpu, id, Route::Vmm, extents[0].start..next);
    let chunks = ids.iter().copied().zip(extents);
    if let Some(allowance) = Allowance::take(ids.len()) {
        segment.parts =
            chunks.map(|(id, chunk)| keep(scope, id, &chunk)).collect::<Result<_, _>>()?;
        segment.mapping = Mapping::gpu(allowance);
    } else {
        let chunks: Vec<_> = chunks.collect();
        try_export(scope, &chunks[0].1)?;
        segment.mapping = Mapping::chunks((), Some(PartSource::Driver(scope.gpu, chunks)));
    }
    CHUNKS.lock().runs.insert(ids, segment.id);
    Ok(cache::insert(segment))
}

/// So that it is the owner, and not its reader, who learns that memory cannot be exported.
fn try_export(scope: &Scope, chunk: &Range<usize>) -> Result<(), ExportError> {
    let start = reservation(chunk.start);
    if start.is_none_or(|start| !CHUNKS.lock().tried.contains(&start)) {
        parts::export(scope, chunk)?;
        CHUNKS.lock().tried.extend(start);
    }
    Ok(())
}

fn keep(scope: &Scope, id: u64, chunk: &Range<usize>) -> Result<Arc<Part>, ExportError> {
    let known = CHUNKS.lock().parts.get(&id).and_then(Weak::upgrade);
    let part = known.map_or_else(|| parts::export(scope, chunk).map(Arc::new), Ok)?;
    CHUNKS.lock().parts.insert(id, Arc::downgrade(&part));
    Ok(part)
}
