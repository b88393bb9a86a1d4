//! Opens a storage that torch exported. Whatever can refuse comes before its counter is taken.

use std::ops::Range;
use std::sync::Arc;

use cudarc::driver::sys::CUresult;

use super::{Counter, CounterSlot, StorageHandle, expandable};
use crate::cuda::{Capability, Event, Failure, Gpu, Place};
use crate::lease::{Kept, Lease, reaper};
use crate::tensor::{Opened, Receiver, View, map_ipc_handle};
use crate::wire::{Layout, Tree};
use crate::{Error, Result};

/// What `_share_cuda_()` returns.
pub struct TorchExport<'a> {
    /// As the producer numbers its GPUs.
    pub ordinal: i32,
    /// `None` for a storage with no memory.
    pub handle: Option<&'a [u8]>,
    pub size: u64,
    pub offset: u64,
    /// The file's name, and the slot.
    pub counter: Option<(&'a [u8], i64)>,
    /// `None` if the producer has waited for its stream itself.
    pub event: Option<&'a [u8]>,
}

pub fn open(export: &TorchExport, layout: Layout, receiver: &dyn Receiver) -> Result<Opened> {
    let handle = export.handle.map(StorageHandle::parse).transpose()?;
    let slot = export.counter.map(|(name, number)| CounterSlot::new(name, number)).transpose()?;
    let event = export.event.map(<[u8; 64]>::try_from).transpose().map_err(|_| {
        error!(BadToken, "an event_handle is 64 bytes. Pass the one from _share_cuda_() as it is.")
    })?;
    let size = handle.as_ref().map_or(0, |_| export.size);
    layout.check(size).map_err(|why| {
        error!(InvalidArgument, "{why}. Check tensor_size, tensor_stride, tensor_offset and dtype.")
    })?;
    let (element, tree) = (layout.dtype.size() as u64, Tree::of(layout));
    receiver.accept(&tree, &|_| true)?;

    let (_tidy, mut kept) = (reaper::tidy_guard()?, Kept::default());
    // Under another `CUDA_VISIBLE_DEVICES` the ordinal means another GPU, or none.
    let guess = Gpu::by_ordinal(export.ordinal).or_else(|_| Gpu::at_hand())?;
    let (gpu, memory) = match &handle {
        Some(handle) => map(handle, slot.as_ref(), guess, &mut kept)?,
        None => (guess, 0..0),
    };
    if export.offset.saturating_add(size) > memory.len() as u64
        || !export.offset.is_multiple_of(element)
    {
        bail!(
            InvalidArgument,
            "a storage of {size} bytes at offset {} is misaligned, or reaches outside its \
             allocation of {} bytes. Check storage_size_bytes and storage_offset_bytes.",
            export.offset,
            memory.len()
        );
    }
    let stream = receiver.stream(gpu)?;
    let scope = stream.enter()?;
    let event = event.map(|event| Event::open(&scope, &event)).transpose();
    let event = event.map_err(|failure| explain(failure, gpu))?;
    if let Some(event) = event.filter(|event| !matches!(event.has_passed(), Ok(true))) {
        stream.wait_event(&scope, &event)?;
        // It must last until the stream has passed it.
        kept.others.push(Box::new(event));
    }
    let lease = Arc::new_cyclic(|lease| {
        kept.others.extend(slot.map(|slot| Box::new(Counter::hold(slot, lease.clone())) as _));
        Lease::new(kept)
    });
    lease.use_on(stream);
    let start = memory.start + export.offset as usize;
    let view = View::create((Place::Gpu(gpu), start..start + size as usize, None), lease);
    Ok(Opened { tree, views: [view].into() })
}

/// Returns the memory with its own GPU, which may not be the `guess`.
fn map(
    handle: &StorageHandle,
    slot: Option<&CounterSlot>,
    guess: &'static Gpu,
    kept: &mut Kept,
) -> Result<(&'static Gpu, Range<usize>)> {
    match handle {
        StorageHandle::Allocation(raw) => {
            let (gpu, segment) = map_ipc_handle(raw, guess, false)?;
            kept.segments.push(Arc::clone(&segment));
            Ok((gpu, segment.range.clone()))
        }
        StorageHandle::Expandable(chunks) => {
            let mapping = expandable::map(chunks, slot.map_or("".as_ref(), |slot| &slot.0), guess)?;
            kept.others.push(Box::new(Arc::clone(&mapping)));
            Ok((mapping.gpu, mapping.range.clone()))
        }
    }
}

fn explain(failure: Failure, gpu: &Gpu) -> Error {
    if failure.is(CUresult::CUDA_ERROR_MAP_FAILED) {
        error!(
            NotShareable,
            "CUDA cannot open this tensor's event: its producer has exited, or has another \
             /dev/shm. Start both containers with --ipc=host, or use cudashare.share() there."
        )
    } else if failure.is(CUresult::CUDA_ERROR_INVALID_CONTEXT) {
        error!(
            NotShareable,
            "CUDA cannot open an event that was made by this process, or under the same pid in \
             another container. Start both containers with --pid=host."
        )
    } else if failure.is(CUresult::CUDA_ERROR_INVALID_HANDLE) {
        error!(NotFound, "this tensor's producer has exited, or has freed it")
    } else if failure.is(CUresult::CUDA_ERROR_INVALID_VALUE) {
        error!(BadToken, "the driver does not take this event_handle for an IPC event")
    } else if failure.is(CUresult::CUDA_ERROR_NOT_SUPPORTED) {
        gpu.lacking(Capability::LegacyIpc, "open this tensor's event. Use cudashare.share() there")
    } else {
        failure.into()
    }
}
