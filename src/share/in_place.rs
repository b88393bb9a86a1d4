//! Whether a storage can be shared where it lies.

use std::ops::Range;
use std::sync::Arc;

use crate::cuda::{Capability, Gpu, Place};
use crate::memory::{ExportError, Segment, export_foreign};
use crate::os::shortage;
use crate::tensor::{Claim, Storage};
use crate::wire::{Cause, Route};
use crate::{Error, Kind};

fn refusal(cause: Cause, message: &str) -> ExportError {
    ExportError { cause: Some(cause), error: error!(NotShareable, "{message}") }
}

/// Its segment, and the claim that keeps it. With none, only the storage's own keep-alives do.
#[inline]
pub fn in_place(
    storage: &Storage,
    readonly: bool,
) -> Result<(Arc<Segment>, Option<Claim>), ExportError> {
    let backing = storage.view.as_ref().and_then(|view| view.backing.as_ref());
    let (segment, claim) = match (backing, storage.place) {
        (Some((segment, claim)), _) => (Arc::clone(segment), Some(pass_on(segment, claim)?)),
        (None, Place::Gpu(gpu)) => (export(gpu, &storage.range)?, None),
        (None, Place::Host) if storage.is_inherited => Err(refusal(
            Cause::CpuMemory,
            "this tensor was inherited through fork, so only the parent can share it in place, and \
             copy=False forbids a copy. Open a token of the parent's, or leave `copy` out to copy \
             it once.",
        ))?,
        (None, Place::Host) => Err(refusal(
            Cause::CpuMemory,
            "this tensor is in ordinary CPU memory, which no other process can map, and copy=False \
             forbids a copy. Move it with cudashare.share_memory_(x), allocate it with \
             cudashare.empty(...), or leave `copy` out to copy it once.",
        ))?,
    };
    let readonly = readonly || segment.readonly;
    if readonly && matches!(segment.route, Route::Ipc { .. }) && has_vmm(&segment) {
        return Err(refusal(
            Cause::ReadOnly,
            "readonly=True cannot be enforced for this tensor: CUDA maps memory of PyTorch's \
             default allocator only for writing. Add copy=True, or allocate it with \
             cudashare.empty(...).",
        ));
    }
    Ok((segment, claim))
}

/// Without VMM a copy could not be made read-only either, so each reader gets one of its own.
fn has_vmm(segment: &Segment) -> bool {
    segment.place.gpu().is_some_and(|gpu| gpu.has(Capability::Vmm))
}

/// The route that readers are given for it.
#[inline]
pub fn route_of(segment: &Segment, readonly: bool) -> Route {
    match segment.route {
        Route::Ipc { .. } if readonly => Route::Private,
        ref route => route.clone(),
    }
}

/// For a value that allows no copy, and has a segment that no reader can map.
pub fn unmappable(readonly: bool) -> Error {
    let lack = match readonly {
        true => "lacks VMM, which read-only memory needs",
        false => "has neither VMM nor legacy IPC",
    };
    error!(
        NotShareable,
        "this tensor cannot be shared in place, since this driver {lack}. Leave `copy` out, and \
         each reader gets a copy."
    )
}

fn export(gpu: &'static Gpu, range: &Range<usize>) -> Result<Arc<Segment>, ExportError> {
    shortage::retrying(|| match export_foreign(gpu, range) {
        Err(ExportError { error: error @ Error { kind: Kind::Resource, .. }, .. }) => Err(error),
        other => Ok(other),
    })?
}

/// A dead owner will never reuse its memory, but some kinds cannot be opened without it.
fn pass_on(segment: &Segment, claim: &Claim) -> Result<Claim, ExportError> {
    match claim {
        _ if segment.is_window() => Err(refusal(
            Cause::Followed,
            "this tensor is followed, so its addresses show another version after each update. Use \
             share(x, copy=True), or share what cudashare.open(name) gives.",
        )),
        Claim::Block(_) => Ok(claim.clone()),
        Claim::Hold(hold) if !hold.owner.is_dead() => Ok(claim.clone()),
        _ if matches!(segment.route, Route::Ipc { .. }) => Err(refusal(
            Cause::OwnerExited,
            "this tensor is mapped from an IPC handle whose process has exited or does not use \
             cudashare, so it cannot be passed on. Use share(x, copy=True).",
        )),
        _ if segment.source().is_some() && !segment.is_own() => Err(refusal(
            Cause::OwnerExited,
            "this tensor is in an expandable segment whose process has exited, and only that \
             process had its descriptors, so it cannot be passed on. Use share(x, copy=True).",
        )),
        _ => Ok(Claim::Orphan),
    }
}
