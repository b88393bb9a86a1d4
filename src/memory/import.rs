//! Maps a peer's segment.

use std::ops::Range;
use std::sync::Arc;

use cudarc::driver::sys::CUresult;

use super::segment::Mapping;
use super::{Part, Role, Segment, cache};
use crate::cuda::{Chunk, Failure, IpcMapping, Place, VmmMapping};
use crate::os::Mmap;
use crate::wire::{Route, SegmentRef};
use crate::{Error, Result};

/// Finds the segment in the cache, or maps it with the descriptors that `fetch` gets.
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
    let parts = if matches!(route, Route::Ipc { .. }) { Vec::new() } else { fetch()? };
    let (range, mapping) = map(wanted, place, &parts)?;
    let (route, parts) = (route.clone(), parts.into_iter().map(Arc::new).collect());
    let role = Role::Imported;
    Ok(cache::insert(Segment { id, route, role, place, readonly, range, parts, mapping }))
}

type Mapped = (Range<usize>, Mapping);

fn map(wanted: &SegmentRef, place: Place, parts: &[Part]) -> Result<Mapped> {
    let plausible = parts.iter().all(|part| (1..1 << 46).contains(&part.size));
    match (&wanted.route, place, parts) {
        (Route::Host, Place::Host, [part]) if plausible => {
            Mmap::new(&part.file, 0, part.size, !wanted.readonly).map(Mapping::host)
        }
        (Route::Vmm, Place::Gpu(gpu), [_, ..]) if plausible => {
            let scope = gpu.enter()?;
            let import = |part: &Part| Ok((Chunk::import(&scope, &part.file)?, part.size));
            let chunks: Result<Vec<_>, Failure> = parts.iter().map(import).collect();
            let map = chunks.and_then(|chunks| VmmMapping::new(&scope, &chunks, !wanted.readonly));
            let map = map.map_err(explain)?;
            Ok((map.range.clone(), Mapping::gpu(map)))
        }
        (Route::Ipc { handle, pid }, Place::Gpu(gpu), _) if !wanted.readonly => {
            let map = IpcMapping::open(&gpu.enter()?, handle);
            let map = map.map_err(|failure| explain_legacy(failure, *pid))?;
            Ok((map.range.clone(), Mapping::gpu(map)))
        }
        _ => bail!(Protocol, "the owner described a segment that cannot exist. It is faulty."),
    }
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
             containers). In the producer, use share(x, copy=True), cudashare.empty(...) or a \
             Writer; or start both containers with --pid=host."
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
