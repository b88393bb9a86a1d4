//! Tensors over GPU memory that cudashare did not share: a bare pointer, or a raw IPC handle.
#![allow(unsafe_code)]

use std::ops::Range;
use std::sync::Arc;

use sha2::{Digest, Sha256};

use super::{Claim, Opened, Receiver, View};
use crate::cuda::{Allocation, Allocator, Gpu, IpcHandle, Place, Scope, extent};
use crate::lease::{KeepAlive, Kept, Lease, reaper};
use crate::memory::{Segment, import_handle};
use crate::wire::{Layout, PeerId, SegmentId, Tree};
use crate::{Error, Kind, Result};

/// Fits the layout's storage around the elements, the first of which is at `address`.
fn span(layout: &mut Layout, address: usize) -> Result<Range<usize>> {
    if !address.is_multiple_of(layout.dtype.size()) {
        bail!(
            InvalidArgument,
            "the first element, at {address:#x}, is not aligned for {}",
            layout.dtype
        );
    }
    layout.fit_storage(address).map_err(|why| error!(InvalidArgument, "{why}"))
}

fn outside(layout: &Layout, size: usize) -> Error {
    error!(
        InvalidArgument,
        "a tensor of {} with shape {:?} and strides {:?} reaches outside its allocation of {size} \
         bytes. Check the shape, the dtype and where it starts.",
        layout.dtype,
        layout.shape,
        layout.strides
    )
}

/// The allocation around `address`, with the adjoining mapped chunks as far as `wanted` needs them.
fn bounds(scope: &Scope, address: usize, wanted: &Range<usize>) -> Result<Range<usize>> {
    let mapped = |address| -> Result<bool> {
        let found = Allocation::at(address)?;
        Ok(found
            .is_some_and(|a| a.allocator == Allocator::Mapped && a.ordinal == scope.gpu.ordinal))
    };
    let mut bounds = extent(scope, address)?;
    if mapped(address)? {
        while bounds.end < wanted.end && mapped(bounds.end)? {
            bounds.end = extent(scope, bounds.end)?.end;
        }
        while bounds.start > wanted.start && mapped(bounds.start - 1)? {
            bounds.start = extent(scope, bounds.start - 1)?.start;
        }
    }
    Ok(bounds)
}

/// Finds the GPU and the bytes of a tensor that is known by a pointer, and checks that they exist.
pub fn locate(address: usize, layout: &mut Layout) -> Result<(&'static Gpu, Range<usize>)> {
    let range = span(layout, address)?;
    let gpu = match Allocation::at(address)? {
        Some(allocation) => Gpu::by_ordinal(allocation.ordinal)?,
        None if range.is_empty() => return Ok((Gpu::current()?, range)),
        None => bail!(
            NotShareable,
            "this array's pointer, {address:#x}, is not GPU memory of this process. It was freed, \
             or it is CPU memory, which is shared as a NumPy array."
        ),
    };
    check_bounds(&gpu.enter()?, address, &range, layout).map(|()| (gpu, range))
}

fn check_bounds(scope: &Scope, address: usize, range: &Range<usize>, of: &Layout) -> Result<()> {
    let bounds = bounds(scope, address, range)?;
    if range.start < bounds.start || range.end > bounds.end {
        return Err(outside(of, bounds.len()));
    }
    Ok(())
}

/// A tensor over GPU memory of any context.
///
/// # Safety
/// The memory stays allocated while `owner` lives or, with no owner, while the tensor does.
pub unsafe fn from_pointer(
    address: usize,
    mut layout: Layout,
    owner: Option<KeepAlive>,
    receiver: &dyn Receiver,
) -> Result<Opened> {
    let Some(allocation) = Allocation::at(address)? else {
        bail!(
            InvalidArgument,
            "{address:#x} is not GPU memory of this process. It was freed, its context was \
             destroyed, or it is a CPU address. To outlive a context, wrap it with copy=True first."
        );
    };
    let range = span(&mut layout, address)?;
    let (gpu, tree) = (Gpu::by_ordinal(allocation.ordinal)?, Tree::of(layout));
    receiver.accept(&tree, &|_| true)?;
    let (_tidy, stream) = (reaper::tidy_guard()?, receiver.stream(gpu)?);
    check_bounds(&gpu.enter()?, address, &range, &tree.tensors[0])?;
    let lease = Lease::new(Kept::default());
    lease.use_on(stream);
    owner.map(|owner| lease.keep_owner(0, || owner)).transpose()?;
    let view = View::create((Place::Gpu(gpu), range, None), Arc::new(lease));
    Ok(Opened { tree, views: [view].into() })
}

/// A tensor over the allocation that a `cudaIpcMemHandle_t` names, from `offset` bytes on. It is
/// on the GPU of that `ordinal` if that can open it, and else on the memory's own.
pub fn open_ipc_handle(
    handle: &[u8],
    offset: i64,
    mut layout: Layout,
    ordinal: Option<i32>,
    receiver: &dyn Receiver,
) -> Result<Opened> {
    let Ok(handle) = <[u8; 64]>::try_from(handle) else {
        let size = handle.len();
        bail!(
            BadToken,
            "a cudaIpcMemHandle_t is 64 bytes, and this is {size}. Pass the raw bytes."
        );
    };
    let Ok(offset) = usize::try_from(offset) else {
        bail!(InvalidArgument, "offset must be 0 or more bytes, not {offset}");
    };
    let (guess, _tidy) = (Gpu::by_ordinal(ordinal.unwrap_or(0))?, reaper::tidy_guard()?);
    let (gpu, segment) = map_ipc_handle(&handle, guess, ordinal.is_some())?;
    let stream = receiver.stream(gpu)?;
    let range = span(&mut layout, segment.range.start.saturating_add(offset))?;
    if range.start < segment.range.start || range.end > segment.range.end {
        return Err(outside(&layout, segment.range.len()));
    }
    let tree = Tree::of(layout);
    receiver.accept(&tree, &|_| true)?;
    let lease = Lease::new(Kept { segments: [Arc::clone(&segment)].into(), ..Kept::default() });
    lease.use_on(stream);
    let located = (Place::Gpu(gpu), range, Some((segment, Claim::Orphan)));
    Ok(Opened { tree, views: [View::create(located, Arc::new(lease))].into() })
}

/// The allocation that another program's handle names, and its GPU, which may not be the `guess`.
/// One that the caller `named` is kept if it can open the handle.
pub fn map_ipc_handle(
    handle: &IpcHandle,
    guess: &'static Gpu,
    named: bool,
) -> Result<(&'static Gpu, Arc<Segment>)> {
    // The driver never gives two allocations one handle, so its hash names the segment.
    let hash = Sha256::digest(handle);
    let owner = PeerId(std::array::from_fn(|i| hash[i]));
    let segment =
        import_handle(SegmentId { owner, serial: 0 }, handle, (guess, named)).map_err(explain)?;
    Ok((segment.place.gpu().unwrap_or(guess), segment))
}

/// The exporter is some other program, so the remedies for a token do not apply.
fn explain(error: Error) -> Error {
    match error.kind {
        Kind::Protocol => {
            error!(BadToken, "the driver does not take these 64 bytes for an IPC handle")
        }
        Kind::NotFound => {
            error!(
                NotFound,
                "this handle's process has exited, or has freed the memory. On WSL2 the driver may \
                 refuse a live one's too."
            )
        }
        Kind::NotShareable => error!(
            NotShareable,
            "CUDA cannot open a handle that was made by this process, or under the same pid in \
             another container. Use from_pointer() within a process, and --pid=host between \
             containers."
        ),
        _ => error,
    }
}
