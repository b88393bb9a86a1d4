//! Tensors to and from a `c10::TensorImpl`, for the C++ header and for tch.
#![allow(unsafe_code)]

use std::collections::BTreeMap;
use std::collections::btree_map::Entry;
use std::ffi::c_void;

use super::tensor::TensorMemory;
use super::{Dtype, Stream, Tensor};
use crate::tensor::refusal;
use crate::torch::{self, Described, TorchStorage};
use crate::wire::{Few, Tree};
use crate::{Result, ops};

/// Registers the `cudashare::` operators with the libtorch that this process has loaded. Call it
/// before loading a TorchScript model that uses them.
pub fn load_ops() -> Result<()> {
    ops::shim().map(drop)
}

impl Dtype {
    /// From the loaded libtorch's number for it.
    pub(crate) fn from_torch(scalar_type: i32) -> Result<Self> {
        ops::shim()?.dtype(scalar_type).map(Self)
    }
}

impl Tensor {
    /// The same memory, on torch's current stream.
    ///
    /// # Safety
    /// `tensor` is a live `c10::TensorImpl`.
    pub(crate) unsafe fn from_torch(tensor: *mut c_void) -> Result<Self> {
        // SAFETY: the caller's promise.
        let described = unsafe { ops::shim()?.inspect(tensor) }?;
        let Described { layout, place, range, storage, view } = described;
        layout.check(range.len() as u64).map_err(refusal)?;
        let foreign = || TensorMemory::foreign(place, range, storage);
        Ok(Self {
            layout,
            memory: view.map_or_else(foreign, TensorMemory::View),
            stream: Stream::torch(),
        })
    }

    /// Gives up a `c10::TensorImpl` for each, ready on torch's current stream. Those that share
    /// memory share a storage.
    pub(crate) fn to_torch<'a>(
        tensors: impl Iterator<Item = &'a Self>,
        mut take: impl FnMut(*mut c_void),
    ) -> Result<()> {
        let shim = ops::shim()?;
        let (mut made, mut numbers) = (Few::<TorchStorage>::new(), BTreeMap::new());
        let mut tensors = tensors.peekable();
        while let Some(tensor) = tensors.next() {
            let tree = Tree::of(tensor.layout.clone());
            torch::accept(&tree, &shim.torch.version, |dtype| shim.has(dtype))?;
            if matches!(tensor.memory, TensorMemory::Foreign(_)) && !tensor.stream.is_torch() {
                tensor.on(&Stream::torch())?;
            }
            let storage = match &tensor.memory {
                TensorMemory::Foreign(foreign) => foreign.owner.downcast_ref().ok_or_else(|| {
                    error!(
                        Unsupported,
                        "this tensor wraps a CPU pointer, which torch cannot keep alive through \
                         cudashare. Use torch's from_blob, or allocate it with empty."
                    )
                })?,
                TensorMemory::View(view) if made.is_empty() && tensors.peek().is_none() => {
                    tensor.ready_for_torch()?;
                    &shim.storage(view.clone())?
                }
                TensorMemory::View(view) => match numbers.entry(std::ptr::from_ref(&**view)) {
                    Entry::Occupied(number) => &made[*number.get()],
                    Entry::Vacant(number) => {
                        tensor.ready_for_torch()?;
                        made.push(shim.storage(view.clone())?);
                        &made[*number.insert(made.len() - 1)]
                    }
                },
            };
            take(shim.tensor(storage, &tensor.layout)?);
        }
        Ok(())
    }

    /// Orders torch's current stream, unless the value was opened on it and used on no other.
    fn ready_for_torch(&self) -> Result<()> {
        let (Some(view), Some(gpu)) = (self.lent()?, self.extent().0.gpu()) else { return Ok(()) };
        let torch = Stream::torch();
        if view.lease.streams()[..] == [torch.pick(gpu)?] {
            return Ok(());
        }
        self.on(&torch).map(drop)
    }
}
