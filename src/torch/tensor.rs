//! Torch's tensors as values, and back, through the shim.
#![allow(unsafe_code)]

use std::mem::MaybeUninit;
use std::ops::Range;
use std::ptr::null_mut;
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering};

use super::tables::{self, Opaque, slice};
use super::{Movable, Pin, Shim, loaded_symbol};
use crate::cuda::{Gpu, Place, or_shortage};
use crate::tensor::{Storage, ViewHandle, refusal};
use crate::wire::{Dims, Dtype, Layout, Tree};
use crate::{Error, Result};

/// Refuses what that version of torch cannot represent.
pub fn accept(tree: &Tree, version: &str, has: impl Fn(&Dtype) -> bool) -> Result<()> {
    for Layout { dtype, shape, strides, .. } in &tree.tensors {
        if !has(dtype) {
            bail!(
                Unsupported,
                "this value has dtype {dtype}, which torch {version} lacks. Open it with \
                 framework=\"dlpack\", or in a later torch."
            );
        }
        if strides.iter().zip(shape).any(|(&stride, &size)| stride < 0 && size > 1) {
            bail!(
                Unsupported,
                "this value has negative strides, which torch lacks. Open it with \
                 framework=\"numpy\" or \"dlpack\"."
            );
        }
    }
    Ok(())
}

/// A reference to a `c10::Storage`, and a pin on its bytes unless they are ours.
pub struct TorchStorage(&'static Shim, Opaque, Option<Pin>);

// SAFETY: its count is atomic, and torch takes the GIL itself where dropping needs it.
unsafe impl Send for TorchStorage {}
// SAFETY: a shared reference only makes more references.
unsafe impl Sync for TorchStorage {}

/// A torch tensor, and the storage that keeps its bytes.
pub struct Described {
    pub layout: Layout,
    pub place: Place,
    pub range: Range<usize>,
    pub storage: TorchStorage,
    /// Set where we made the storage.
    pub view: Option<ViewHandle>,
    /// We made it, but before a fork.
    pub is_inherited: bool,
}

impl TorchStorage {
    /// Whether it still has the bytes that it was described with.
    pub fn has(&self, bytes: &Range<usize>) -> bool {
        self.2.as_ref().is_none_or(|pin| pin.is_in_place(bytes))
    }
}

impl Drop for TorchStorage {
    fn drop(&mut self) {
        // The pin needs the storage.
        self.2 = None;
        // SAFETY: the shim made it for us.
        unsafe { (self.0.calls.drop_storage)(self.1) }
    }
}

fn failed(why: String) -> Error {
    error!(Unsupported, "torch could not make the tensor: {why}")
}

impl Shim {
    pub fn dtype(&self, scalar_type: i32) -> Result<Dtype> {
        let Some((name, dtype)) = self.scalar_types.get(scalar_type as usize) else {
            bail!(InvalidArgument, "{scalar_type} is no dtype of torch {}", self.torch.version);
        };
        dtype.clone().ok_or_else(|| refusal(format_args!("a tensor of dtype {name}")))
    }

    fn scalar_type(&self, dtype: &Dtype) -> Option<i32> {
        let same = |(_, known): &(_, Option<Dtype>)| known.as_ref() == Some(dtype);
        self.scalar_types.iter().position(same).map(|number| number as i32)
    }

    pub fn has(&self, dtype: &Dtype) -> bool {
        self.scalar_type(dtype).is_some()
    }

    /// Initialises torch's CUDA for a GPU, or for its current one.
    pub fn prepare(&self, gpu: Option<&'static Gpu>) -> Result<&'static Gpu> {
        // One bit for each ordinal. Relaxed: torch's own initialisation is synchronised.
        static READY: AtomicU64 = AtomicU64::new(0);
        let bit = |ordinal: i32| 1u64.checked_shl(ordinal as u32).unwrap_or(0);
        if let Some(gpu) = gpu.filter(|gpu| READY.load(Ordering::Relaxed) & bit(gpu.ordinal) != 0) {
            return Ok(gpu);
        }
        // In the GPU's context torch has no device to switch to, so the caller's stays as it is.
        let _scope = Gpu::all().and_then(|_| gpu.map(Gpu::enter).transpose())?;
        let mut ordinal = gpu.map_or(-1, |gpu| gpu.ordinal);
        // SAFETY: it reads and writes one integer.
        self.outcome(unsafe { (self.calls.prepare_gpu)(&mut ordinal) }).map_err(|why| {
            let remedy = match loaded_symbol("libtorch_cuda.so", "_ZN2at4cuda9warp_sizeEv") {
                Some(_) => "",
                None => {
                    " libtorch_cuda.so is not loaded. Use a CUDA build of torch, and link a native \
                     program with -Wl,--no-as-needed -ltorch."
                }
            };
            or_shortage(error!(
                Cuda,
                "torch {} cannot use the GPU: {why}{remedy}", self.torch.version
            ))
        })?;
        READY.fetch_or(bit(ordinal), Ordering::Relaxed);
        Gpu::by_ordinal(ordinal)
    }

    /// # Safety
    /// `tensor` is a live `c10::TensorImpl`.
    pub unsafe fn describe(&'static self, tensor: Opaque) -> Result<(Layout, Storage)> {
        // SAFETY: the caller's promise.
        let Described { layout, place, range, storage, view, is_inherited } =
            unsafe { self.inspect(tensor) }?;
        let mut storage = match view {
            Some(view) => Storage::of(Arc::clone(view.peek())),
            // SAFETY: the storage keeps its bytes.
            None => unsafe { Storage::new(place, range, Box::new(storage)) },
        };
        storage.is_inherited = is_inherited;
        Ok((layout, storage))
    }

    /// # Safety
    /// `tensor` is a live `c10::TensorImpl`.
    pub unsafe fn inspect(&'static self, tensor: Opaque) -> Result<Described> {
        let (mut raw, mut bytes, mut held) =
            (MaybeUninit::uninit(), MaybeUninit::uninit(), null_mut());
        // SAFETY: on success the shim has filled all three. The storage keeps the bytes, and the
        // handle among them, alive.
        unsafe {
            let status =
                (self.calls.describe)(tensor, raw.as_mut_ptr(), bytes.as_mut_ptr(), &mut held);
            self.outcome(status).map_err(refusal)?;
            let (raw, bytes, mut held) =
                (raw.assume_init(), bytes.assume_init(), TorchStorage(self, held, None));
            let layout = Layout {
                storage: 0,
                dtype: self.dtype(raw.scalar_type)?,
                shape: slice(raw.shape, raw.dimensions).into(),
                strides: slice(raw.strides, raw.dimensions).into(),
                offset: raw.offset,
                conjugate: raw.conjugate,
                negative: raw.negative,
            };
            let (place, range) =
                (Place::from_ordinal(bytes.device)?, bytes.data..bytes.data + bytes.size);
            if bytes.view.is_null() {
                // A `c10::Storage` is a pointer to its `StorageImpl`.
                held.2 = Pin::new(*held.1.cast(), &range, place != Place::Host)?;
            }
            let view =
                bytes.view.cast::<ViewHandle>().as_ref().filter(|view| view.live().is_some());
            let is_inherited = view.is_none() && !bytes.view.is_null();
            Ok(Described { layout, place, range, view: view.cloned(), storage: held, is_inherited })
        }
    }

    /// The tensor, and a reference to its storage that does not pin it.
    ///
    /// # Safety
    /// `tensor` is a live `c10::TensorImpl`.
    pub unsafe fn movable(&'static self, tensor: Opaque) -> Result<(Movable, TorchStorage)> {
        // SAFETY: the caller's promise.
        let Described { place, range, storage: mut held, .. } = unsafe { self.inspect(tensor) }?;
        held.2 = None;
        // SAFETY: a `c10::Storage` is a pointer to its `StorageImpl`.
        let storage = unsafe { *held.1.cast() };
        Ok((Movable { tensor: tensor as usize, storage, place, range }, held))
    }

    /// A storage whose deleter drops the handle.
    pub fn storage(&'static self, view: ViewHandle) -> Result<TorchStorage> {
        let (data, size, device) = (view.range.start, view.range.len(), view.place.ordinal());
        let bytes =
            tables::Bytes { data, size, device, view: Box::into_raw(Box::new(view)).cast() };
        let mut storage = null_mut();
        // SAFETY: the handle keeps the bytes mapped until the deleter gets it back.
        self.outcome(unsafe { (self.calls.make_storage)(&bytes, &mut storage) }).map_err(failed)?;
        Ok(TorchStorage(self, storage, None))
    }

    /// A new `c10::TensorImpl`, which the caller owns. The layout has passed `accept`.
    pub fn tensor(&self, storage: &TorchStorage, layout: &Layout) -> Result<Opaque> {
        let strides: Dims = layout.strides.iter().map(|&stride| stride.max(0)).collect();
        let raw = tables::TorchLayout {
            scalar_type: self.scalar_type(&layout.dtype).expect("`accept` has checked it"),
            conjugate: layout.conjugate,
            negative: layout.negative,
            dimensions: layout.shape.len(),
            shape: layout.shape.as_ptr(),
            strides: strides.as_ptr(),
            offset: layout.offset,
        };
        let mut tensor = null_mut();
        // SAFETY: a checked layout has a stride for each dimension.
        self.outcome(unsafe { (self.calls.make_tensor)(storage.1, &raw, &mut tensor) })
            .map_err(failed)?;
        Ok(tensor)
    }

    /// A new reference to a Python tensor.
    ///
    /// # Safety
    /// `wrap` is `THPVariable_Wrap`, and the GIL is held.
    pub unsafe fn python_tensor(
        &self,
        storage: &TorchStorage,
        layout: &Layout,
        wrap: Opaque,
    ) -> Result<Opaque> {
        let (tensor, mut object) = (self.tensor(storage, layout)?, null_mut());
        // SAFETY: the caller's promise, and the tensor is ours to give up.
        self.outcome(unsafe { (self.calls.to_python)(tensor, wrap, &mut object) })
            .map_err(failed)?;
        Ok(object)
    }
}
