//! The calls behind `cudashare.compat`.

use pyo3::prelude::*;
use pyo3::types::PyBytes;

use super::framework::target;
use super::objects::{Object, layout};
use super::unpack::unpack;
use crate::torch::{StorageHandle, TorchExport};
use crate::wire::Layout;

type Bytes = Option<Vec<u8>>;

/// `view` is shape, strides, offset and dtype. `storage` is ordinal, handle, size and offset.
#[pyfunction]
pub fn _open_torch_export<'py>(
    view: (Object<'py>, Object<'py>, i64, Object<'py>),
    storage: (i32, Bytes, u64, u64),
    counter: (Bytes, i64),
    event: Bytes,
) -> PyResult<Object<'py>> {
    let ((shape, strides, offset, dtype), py) = (&view, view.0.py());
    let layout = Layout { offset: *offset, ..layout(shape, dtype, Some(strides))? };
    let export = TorchExport {
        ordinal: storage.0,
        handle: storage.1.as_deref(),
        size: storage.2,
        offset: storage.3,
        counter: counter.0.as_deref().map(|name| (name, counter.1)),
        event: event.as_deref(),
    };
    let target = target(py, None, None)?;
    unpack(py, py.detach(|| target.open_torch_export(&export, layout))?, target.format)
}

#[pyfunction]
pub fn _convert_torch_handle<'py>(
    py: Python<'py>,
    handle: &[u8],
    release: (u32, u32),
) -> PyResult<Bound<'py, PyBytes>> {
    Ok(PyBytes::new(py, &StorageHandle::parse(handle)?.encode(release)?))
}
