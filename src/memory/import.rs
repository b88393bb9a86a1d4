//! Maps a peer's segment.

use std::ops::Range;
use std::sync::Arc;

use cudarc::driver::sys::CUresult;

use super::parts::{Allowance, PartSource};
use super::segment::Mapping;
use super::{Part, Remainder, Role, Segment, cache};
use crate::cuda::{Chunk, Failure, Gpu, IpcMapping, Place, VmmMapping};
use crate::os::{Deadline, Mmap};
use crate::wire::{Route, SegmentRef};
use crate::{Error, Result};

/// Finds the segment in the cache, or maps it with the descriptors that `fetch` gets. Where those
/// are only the first, it leaves a [`Remainder`].
pub fn import(
    wanted: &SegmentRef,
    place: Place,
    fetch: impl FnOnce() -> Result<Vec<Part>>,
) -> Result<Arc<Segment>> {
    cache::get(wanted.id, wanted.readonly).map_or_else(|| import_anew(wanted, place, fetch), Ok)
}

#[cold]
fn import_anew(
    wanted: &SegmentRef,
    place: Place,
    fetch: impl FnOnce() -> Result<Vec<Part>>,
) -> Result<Arc<Segment>> {
    let &SegmentRef { id, ref route, readonly } = wanted;
    let fetch = || if matches!(route, Route::Ipc { .. }) { Ok(Vec::new()) } else { fetch() };
    let (parts, remainder) = Remainder::left_by(fetch);
    let mut parts = parts?;
    let (range, mapping) = map(wanted, place, &mut parts, remainder)?;
    let (route, parts) = (route.clone(), parts.into_iter().map(Arc::new).collect());
    let role = Role::Imported;
    Ok(cache::insert(Segment { id, route, role, place, readonly, range, parts, mapping }))
}

type Mapped = (Range<usize>, Mapping);

fn impossible() -> Error {
    error!(Protocol, "the owner described a segment that cannot exist. It is faulty.")
}

fn is_plausible(part: &Part) -> bool {
    (1..1 << 46).contains(&part.size)
}

/// It leaves in `parts` those that are to be kept.
fn map(
    wanted: &SegmentRef,
    place: Place,
    parts: &mut Vec<Part>,
    remainder: Option<Remainder>,
) -> Result<Mapped> {
    let is_whole = remainder.is_none_or(|remainder| remainder.total <= parts.len());
    match (&wanted.route, place, &parts[..]) {
        (Route::Host, Place::Host, [part]) if is_plausible(part) && is_whole => {
            Mmap::new(&part.file, 0, part.size, !wanted.readonly).map(Mapping::host)
        }
        (Route::Vmm, Place::Gpu(gpu), [_, ..]) => map_chunks(wanted, gpu, parts, remainder),
        (Route::Ipc { handle, pid }, Place::Gpu(gpu), _) if !wanted.readonly => {
            let map = IpcMapping::open(&gpu.enter()?, handle);
            let map = map.map_err(|failure| explain_legacy(failure, *pid))?;
            Ok((map.range.clone(), Mapping::gpu(map)))
        }
        _ => Err(impossible()),
    }
}

fn map_chunks(
    &SegmentRef { id, readonly, .. }: &SegmentRef,
    gpu: &'static Gpu,
    kept: &mut Vec<Part>,
    remainder: Option<Remainder>,
) -> Result<Mapped> {
    // A segment of a peer's pool has one part, which is always kept.
    let is_run = |rest: &Remainder| rest.total > 1 || id.serial & Segment::CHUNK_SERIALS != 0;
    let remainder = remainder.filter(is_run);
    let allowance = remainder.and_then(|rest| Allowance::take(rest.total));
    let source = remainder.filter(|_| allowance.is_none()).map(|rest| PartSource::Owner(rest.ask));
    let (scope, mut chunks, mut batch) = (gpu.enter()?, Vec::new(), std::mem::take(kept));
    // The timeout is for an owner that does not answer, and not for a segment of many batches.
    let patience = remainder.map(|rest| rest.deadline.left()).unwrap_or_default();
    loop {
        for part in batch {
            is_plausible(&part).then_some(()).ok_or_else(impossible)?;
            chunks.push((Chunk::import(&scope, &part.file).map_err(explain)?, part.size));
            kept.extend(source.is_none().then_some(part));
        }
        let Some(rest) = remainder.filter(|rest| chunks.len() < rest.total) else { break };
        batch = (rest.ask)(rest.peer, id, chunks.len(), Deadline::after(patience))?.parts;
    }
    let map = VmmMapping::new(&scope, &chunks, !readonly).map_err(explain)?;
    Ok((map.range.clone(), Mapping::chunks((map, allowance), source)))
}

/// Blames the peer for the errors that a wrong descriptor, handle or size gives.
fn explain(failure: Failure) -> Error {
    use CUresult::{CUDA_ERROR_INVALID_VALUE, CUDA_ERROR_NOT_SUPPORTED, CUDA_ERROR_UNKNOWN};
    let wrong = [CUDA_ERROR_INVALID_VALUE, CUDA_ERROR_NOT_SUPPORTED, CUDA_ERROR_UNKNOWN];
    if !wrong.into_iter().any(|code| failure.is(code)) {
        return failure.into();
    }
    error!(
        Protocol,
        "the driver does not take what the owner sent for GPU memory of that size: {failure}. The \
         owner is faulty, or this driver cannot share memory."
    )
}

fn explain_legacy(failure: Failure, pid: u32) -> Error {
    if failure.is(CUresult::CUDA_ERROR_INVALID_CONTEXT) && pid == std::process::id() {
        error!(
            NotShareable,
            "this tensor is in PyTorch's default allocator, and CUDA cannot open such memory from \
             a process with the same pid as its owner (both are pid {pid}, in separate \
             containers). In the producer, use cudashare.share_memory_(x), share(x, copy=True), \
             cudashare.empty(...) or a Writer; or start both containers with --pid=host."
        )
    } else if failure.is(CUresult::CUDA_ERROR_INVALID_HANDLE) {
        error!(
            NotFound,
            "the process that allocated this tensor has exited, and memory of PyTorch's default \
             allocator cannot be opened after that. Keep it running until wait_opened() returns."
        )
    } else {
        explain(failure)
    }
}
