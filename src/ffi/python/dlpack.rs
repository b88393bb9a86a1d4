//! DLPack capsules, legacy and versioned, in both directions.
#![allow(unsafe_code)]

use std::ffi::{CStr, c_void};
use std::ptr::null_mut;

use pyo3::exceptions::PyBufferError;
use pyo3::ffi::{PyCapsule_GetPointer, PyCapsule_IsValid, PyCapsule_New, PyObject};
use pyo3::prelude::*;

use super::objects::{Object, Reference, adapters};
use crate::cuda::{Place, Stream};
use crate::tensor::{Storage, ViewHandle, refusal};
use crate::torch::stream;
use crate::wire::{DlType, Dtype, Layout, MAX_DIMENSIONS};

const LEGACY: &CStr = c"dltensor";
const VERSIONED: &CStr = c"dltensor_versioned";
const CPU: i32 = 1;
const CUDA: i32 = 2;
const CUDA_HOST: i32 = 3;
const CUDA_MANAGED: i32 = 13;

#[repr(C)]
struct DlTensor {
    data: usize,
    device: [i32; 2],
    dimensions: i32,
    dtype: DlType,
    shape: *const i64,
    strides: *const i64,
    byte_offset: u64,
}

#[repr(C)]
struct Legacy {
    tensor: DlTensor,
    context: *mut c_void,
    deleter: unsafe extern "C" fn(*mut c_void),
}

#[repr(C)]
struct Versioned {
    version: [u32; 2],
    context: *mut c_void,
    deleter: unsafe extern "C" fn(*mut c_void),
    /// Bit 0 says that the memory is read-only, and bit 1 that it is a copy.
    flags: u64,
    tensor: DlTensor,
}

/// The struct that a consumer sees, followed by what it points into.
#[repr(C)]
struct Exported<Managed> {
    managed: Managed,
    dimensions: Vec<i64>,
    /// `None` where there are no bytes: torch 2.1 never calls the deleter of a null pointer.
    handle: Option<ViewHandle>,
}

pub fn device(place: Place) -> (i32, i32) {
    place.gpu().map_or((CPU, 0), |gpu| (CUDA, gpu.ordinal))
}

unsafe extern "C" fn delete<Managed>(exported: *mut c_void) {
    // SAFETY: `capsule` boxed it, and DLPack has the deleter called once.
    let exported = unsafe { Box::from_raw(exported.cast::<Exported<Managed>>()) };
    exported.handle.as_ref().inspect(|handle| stream::note_current(handle));
}

/// # Safety
/// `object` is a live Python object.
unsafe fn content(object: *mut PyObject, name: &CStr) -> Option<*mut c_void> {
    // SAFETY: the caller's promise. Neither call raises when they are made in this order.
    unsafe {
        (PyCapsule_IsValid(object, name.as_ptr()) == 1)
            .then(|| PyCapsule_GetPointer(object, name.as_ptr()))
    }
}

/// A consumer renames the capsule that it takes, so one with its first name is still ours.
unsafe extern "C" fn delete_untaken(capsule: *mut PyObject) {
    // SAFETY: the name tells which struct `export` put there.
    unsafe {
        content(capsule, LEGACY).inspect(|&exported| delete::<Legacy>(exported));
        content(capsule, VERSIONED).inspect(|&exported| delete::<Versioned>(exported));
    }
}

fn capsule<'py, Managed>(
    py: Python<'py>,
    name: &'static CStr,
    exported: Exported<Managed>,
) -> PyResult<Object<'py>> {
    let exported = Box::into_raw(Box::new(exported)).cast();
    // SAFETY: the capsule takes the box over, or we take it back.
    unsafe {
        let capsule = PyCapsule_New(exported, name.as_ptr(), Some(delete_untaken));
        Bound::from_owned_ptr_or_err(py, capsule).inspect_err(|_| delete::<Managed>(exported))
    }
}

/// `versioned` is `None` for a legacy capsule, and else says whether the memory is a fresh copy.
pub fn export<'py>(
    py: Python<'py>,
    handle: &ViewHandle,
    layout: &Layout,
    versioned: Option<bool>,
) -> PyResult<Object<'py>> {
    let lacking = || PyBufferError::new_err(format!("DLPack has no dtype {}", layout.dtype));
    let (count, dimensions) =
        (layout.shape.len(), [&layout.shape[..], &layout.strides[..]].concat());
    let tensor = DlTensor {
        data: layout.first_element(handle.range.start),
        device: device(handle.place).into(),
        dimensions: count as i32,
        dtype: layout.dtype.dlpack().ok_or_else(lacking)?,
        shape: dimensions.as_ptr(),
        strides: dimensions[count..].as_ptr(),
        byte_offset: 0,
    };
    let (readonly, context) = (u64::from(handle.is_readonly()), null_mut());
    let handle = (!handle.range.is_empty()).then(|| handle.clone());
    if let Some(copied) = versioned {
        let (deleter, flags) = (delete::<Versioned> as _, readonly | u64::from(copied) << 1);
        let managed = Versioned { version: [1, 1], context, deleter, flags, tensor };
        capsule(py, VERSIONED, Exported { managed, dimensions, handle })
    } else {
        let managed = Legacy { tensor, context, deleter: delete::<Legacy> };
        capsule(py, LEGACY, Exported { managed, dimensions, handle })
    }
}

/// Describes another framework's tensor, which orders its own work before `stream(place)`.
pub fn import(
    x: &Object,
    stream: impl FnOnce(Place) -> PyResult<Option<Stream>>,
) -> PyResult<(Layout, Storage)> {
    let place = match x.call_method0("__dlpack_device__")?.extract()? {
        (CPU | CUDA_HOST, _) => Place::Host,
        (CUDA | CUDA_MANAGED, ordinal) => Place::from_ordinal(ordinal)?,
        (other, _) => Err(refusal(format_args!("a tensor on DLPack's device type {other}")))?,
    };
    let handle = stream(place)?.map(Stream::handle);
    let (capsule, immutable): (Object, bool) =
        adapters(x.py())?.call_method1("export_dlpack", (x, handle))?.extract()?;
    // SAFETY: a capsule of either name holds that struct, which lives as long as the capsule,
    // since we never rename it. So does the memory.
    unsafe {
        let legacy = content(capsule.as_ptr(), LEGACY).map(|raw| &(*raw.cast::<Legacy>()).tensor);
        let versioned = content(capsule.as_ptr(), VERSIONED).map(|raw| raw.cast::<Versioned>());
        let versioned = versioned.filter(|&raw| (*raw).version[0] == 1).map(|raw| &*raw);
        let readonly = immutable || versioned.is_some_and(|versioned| versioned.flags & 1 != 0);
        let versioned = versioned.map(|versioned| &versioned.tensor);
        let tensor =
            legacy.or(versioned).ok_or_else(|| refusal("an unknown kind of DLPack capsule"))?;
        let count = tensor.dimensions as usize;
        if count > MAX_DIMENSIONS {
            Err(refusal("a tensor of more than 64 dimensions"))?;
        }
        let list = |first: *const i64| {
            (!first.is_null()).then(|| std::slice::from_raw_parts(first, count))
        };
        let dtype = Dtype::from_dlpack(tensor.dtype)
            .ok_or_else(|| refusal(format_args!("a tensor of DLPack's {:?}", tensor.dtype)))?;
        let size = dtype.size() as i64;
        let mut layout =
            Layout::new(dtype, list(tensor.shape).unwrap_or(&[]), list(tensor.strides));
        // Some releases of CuPy divide a negative stride by the element's size as if unsigned.
        layout.strides.iter_mut().for_each(|stride| *stride = stride.wrapping_mul(size) / size);
        let range = layout
            .fit_storage(tensor.data.wrapping_add(tensor.byte_offset as usize))
            .map_err(refusal)?;
        Ok((layout, Storage::new(place, range, Reference::new(capsule)).readonly(readonly)))
    }
}
