//! The memory behind a tensor object of a binding's own, and its use on further streams.
#![allow(unsafe_code)]

use std::any::Any;
use std::ops::Range;
use std::sync::Arc;

use super::{StreamChoice, TorchRuntime};
use crate::Result;
use crate::cuda::Place;
use crate::lease::{Kept, Lease};
use crate::tensor::{Storage, View, ViewHandle};
use crate::torch::{self, Movable};

/// Moves torch's storages into our own memory, on its current streams.
///
/// # Safety
/// As for [`torch::share_memory`].
pub unsafe fn share_memory<E: From<crate::Error>>(
    tensors: &[Movable],
    runtime: &'static dyn TorchRuntime,
    warn: impl Fn(&str) -> Result<(), E>,
) -> Result<(), E> {
    // SAFETY: the caller's promise.
    unsafe { torch::share_memory(tensors, &|gpu| StreamChoice::Torch(runtime).pick(gpu), warn) }
}

/// Memory that cudashare neither allocated nor opened.
pub struct Foreign {
    pub place: Place,
    pub range: Range<usize>,
    pub owner: Arc<dyn Any + Send + Sync>,
    /// It keeps `owner` for the other streams that the memory is used on.
    lease: Lease,
}

#[derive(Clone)]
pub enum TensorMemory {
    View(ViewHandle),
    Foreign(Arc<Foreign>),
}

impl TensorMemory {
    /// # Safety
    /// The range is memory of that place for as long as `owner` lives.
    pub unsafe fn foreign(
        place: Place,
        range: Range<usize>,
        owner: impl Any + Send + Sync,
    ) -> Self {
        let (owner, lease) = (Arc::new(owner), Lease::new(Kept::default()));
        Self::Foreign(Arc::new(Foreign { place, range, owner, lease }))
    }

    pub fn extent(&self) -> (Place, &Range<usize>) {
        match self {
            Self::View(view) => (view.place, &view.range),
            Self::Foreign(foreign) => (foreign.place, &foreign.range),
        }
    }

    /// Our view of it, unless it is foreign.
    pub fn view(&self) -> Result<Option<&Arc<View>>> {
        if let Self::View(view) = self { view.get("tensor").map(Some) } else { Ok(None) }
    }

    pub fn storage(&self) -> Result<Storage> {
        Ok(match self {
            // SAFETY: its owner keeps the range, as `foreign` was promised.
            Self::Foreign(foreign) => unsafe {
                Storage::new(foreign.place, foreign.range.clone(), Box::new(Arc::clone(foreign)))
            },
            Self::View(view) => Storage::of(Arc::clone(view.get("tensor")?)),
        })
    }

    /// Keeps it from being reused until that stream has passed.
    pub fn record(&self, stream: &StreamChoice) -> Result<()> {
        let Some(gpu) = self.view().map(|_| self.extent().0.gpu())? else { return Ok(()) };
        match self {
            Self::View(view) => stream.record(&view.lease, gpu),
            Self::Foreign(foreign) => {
                foreign.lease.keep_owner(0, || Box::new(Arc::clone(&foreign.owner)))?;
                stream.record(&foreign.lease, gpu)
            }
        }
    }

    /// Like `record`, and puts that stream behind the work so far of the one that it is ready on.
    pub fn pass(&self, from: &StreamChoice, to: &StreamChoice) -> Result<()> {
        self.record(to)?;
        let Some(gpu) = self.extent().0.gpu() else { return Ok(()) };
        to.pick_user(gpu)?.follow(from.pick(gpu)?)?;
        // Torch's current stream may have changed since the value was opened.
        self.view()?.map_or(Ok(()), |view| to.order(&view.lease, gpu))
    }

    /// Like `pass`, unless it was opened on `to` and used on no other stream.
    pub fn ready(&self, from: &StreamChoice, to: &StreamChoice) -> Result<()> {
        let is_ready = match (self.view()?, self.extent().0.gpu()) {
            (Some(view), Some(gpu)) => view.lease.streams()[..] == [to.pick(gpu)?],
            (_, gpu) => gpu.is_none() || from.is_same(to),
        };
        if is_ready { Ok(()) } else { self.pass(from, to) }
    }
}
