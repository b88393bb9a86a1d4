//! The calls that make a tensor without a token.
#![allow(unsafe_code)]

use pyo3::prelude::*;

use super::framework::{place, target};
use super::objects::{Object, Reference, adapters, layout};
use super::unpack::unpack;
use crate::cuda::Place;
use crate::frontend::KeepAlive;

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
    let (layout, target) = (layout(shape, dtype, None)?, target(py, framework, None)?);
    let place = place(&target, Some(device))?.expect("one is given");
    unpack(py, py.detach(|| target.empty(layout, place))?, target.format)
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
    let (layout, target) = (layout(shape, dtype, strides)?, target(py, framework, None)?);
    let owner = owner.map(|owner| Reference::new(owner) as KeepAlive);
    // SAFETY: the caller promises that the memory outlives the tensor.
    unpack(py, py.detach(|| unsafe { target.wrap(address, layout, owner, copy) })?, target.format)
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
    let (layout, target) = (layout(shape, dtype, strides)?, target(py, framework, None)?);
    let handle = adapters.call_method1("handle_bytes", (handle,))?;
    let handle: &[u8] = handle.extract()?;
    let ordinal = place(&target, device)?.map_or(0, Place::ordinal);
    let opened = py.detach(|| target.open_ipc_handle(handle, offset, layout, ordinal))?;
    unpack(py, opened, target.format)
}
