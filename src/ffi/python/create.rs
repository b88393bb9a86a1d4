//! The calls that make a tensor without a token.
#![allow(unsafe_code)]

use pyo3::prelude::*;

use super::framework::Target;
use super::pack::Reference;
use super::unpack::unpack;
use super::{Object, adapters};
use crate::cuda::Place;
use crate::lease::KeepAlive;
use crate::tensor;
use crate::wire::{Dtype, Layout};

pub fn layout(shape: &Object, dtype: &Object, strides: Option<&Object>) -> PyResult<Layout> {
    let adapters = adapters(shape.py())?;
    let integers = |list| adapters.call_method1("integers", (list,))?.extract::<Vec<i64>>();
    let name: String = adapters.call_method1("dtype_name", (dtype,))?.extract()?;
    let dtype = Dtype::from_name(&name)
        .ok_or_else(|| error!(Unsupported, "{name:?} is not a dtype that cudashare can carry"))?;
    Ok(Layout::new(dtype, &integers(shape)?, strides.map(integers).transpose()?.as_deref()))
}

/// Returns an uninitialised tensor in memory that can be shared across any boundary.
#[pyfunction]
#[pyo3(signature = (shape, *, dtype, device, framework=None))]
pub fn empty<'py>(
    shape: &Object<'py>,
    dtype: &Object<'py>,
    device: &Object<'py>,
    framework: Option<&str>,
) -> PyResult<Object<'py>> {
    let py = shape.py();
    let (layout, target) = (layout(shape, dtype, None)?, Target::new(py, framework, None)?);
    let place = target.place(device)?;
    unpack(py, py.detach(|| tensor::empty(layout, place, &target))?, target.framework)
}

/// Returns a tensor over GPU memory from any context, which must outlive it.
///
/// The range is checked, and `owner` lives as long as the tensor. `copy=True` returns a finished,
/// independent copy. Strides count elements.
#[pyfunction]
#[pyo3(signature = (ptr, shape, dtype, *, strides=None, owner=None, copy=false, framework=None))]
pub fn from_pointer<'py>(
    ptr: i128,
    shape: &Object<'py>,
    dtype: &Object<'py>,
    strides: Option<&Object<'py>>,
    owner: Option<Object<'py>>,
    copy: bool,
    framework: Option<&str>,
) -> PyResult<Object<'py>> {
    let py = shape.py();
    let address = ptr.try_into().map_err(|_| error!(InvalidArgument, "{ptr} is not an address"))?;
    let (layout, target) = (layout(shape, dtype, strides)?, Target::new(py, framework, None)?);
    let owner = owner.map(|owner| Reference::new(owner) as KeepAlive);
    // SAFETY: the caller promises that the memory outlives the tensor.
    let opened =
        py.detach(|| unsafe { tensor::from_pointer(address, layout, owner, copy, &target) })?;
    unpack(py, opened, target.framework)
}

/// Returns a tensor over the memory of a raw 64-byte cudaIpcMemHandle_t from any CUDA program.
///
/// Strides count elements, and `offset` counts bytes. Nothing is ordered, and nothing keeps the
/// exporter from reusing the memory.
#[pyfunction]
#[pyo3(signature = (handle, shape, dtype, *, strides=None, offset=0, device=None, framework=None))]
#[pyo3(
    text_signature = "(handle, shape, dtype, *, strides=None, offset=0, device=0, framework=None)"
)]
pub fn open_ipc_handle<'py>(
    handle: &Object<'py>,
    shape: &Object<'py>,
    dtype: &Object<'py>,
    strides: Option<&Object<'py>>,
    offset: i64,
    device: Option<&Object<'py>>,
    framework: Option<&str>,
) -> PyResult<Object<'py>> {
    let (py, adapters) = (shape.py(), adapters(shape.py())?);
    let (layout, target) = (layout(shape, dtype, strides)?, Target::new(py, framework, None)?);
    let handle: Vec<u8> = adapters.call_method1("handle_bytes", (handle,))?.extract()?;
    let ordinal = device.map_or(Ok(0), |device| target.place(device).map(Place::ordinal))?;
    let opened =
        py.detach(|| tensor::open_ipc_handle(&handle, offset, layout, ordinal, &target))?;
    unpack(py, opened, target.framework)
}
