//! `cudashare.Array`: an opened tensor that belongs to no framework.

use std::sync::Arc;

use pyo3::exceptions::PyBufferError;
use pyo3::prelude::*;
use pyo3::types::PyTuple;

use super::streams::{self, Choice};
use super::{Object, dlpack};
use crate::Result;
use crate::manifest::Layout;
use crate::share::{Handle, View};

/// A view of shared memory, which any framework takes with its `from_dlpack`.
#[pyclass(frozen, module = "cudashare")]
pub struct Array {
    handle: Handle,
    pub layout: Layout,
}

impl Array {
    pub fn new(handle: Handle, layout: Layout) -> Self {
        Self { handle, layout }
    }

    pub fn view(&self) -> Result<&Arc<View>> {
        self.handle.live().ok_or_else(|| {
            error!(Unsupported, "this array was inherited through fork. Open it in this process.")
        })
    }
}

#[pymethods]
impl Array {
    #[getter]
    fn shape<'py>(&self, py: Python<'py>) -> PyResult<Bound<'py, PyTuple>> {
        PyTuple::new(py, &self.layout.shape)
    }

    /// In elements.
    #[getter]
    fn strides<'py>(&self, py: Python<'py>) -> PyResult<Bound<'py, PyTuple>> {
        PyTuple::new(py, &self.layout.strides)
    }

    /// The dtype's name, such as "float32".
    #[getter]
    fn dtype(&self) -> &str {
        self.layout.dtype.name()
    }

    /// "cpu" or "cuda:N".
    #[getter]
    fn device(&self) -> String {
        self.handle.place.gpu().map_or("cpu".into(), |gpu| format!("cuda:{}", gpu.ordinal))
    }

    #[getter]
    fn readonly(&self) -> bool {
        self.handle.is_readonly()
    }

    /// The address of the first element.
    fn data_ptr(&self) -> usize {
        self.handle.first_element(&self.layout)
    }

    fn __repr__(&self) -> String {
        let Layout { shape, dtype, .. } = &self.layout;
        format!("cudashare.Array(shape={shape:?}, dtype={dtype}, device={})", self.device())
    }

    fn __dlpack_device__(&self) -> (i32, i32) {
        dlpack::device(self.handle.place)
    }

    #[pyo3(signature = (*, stream=None, max_version=None, dl_device=None, copy=None))]
    fn __dlpack__<'py>(
        &self,
        py: Python<'py>,
        stream: Option<isize>,
        max_version: Option<(u32, u32)>,
        dl_device: Option<(i32, i32)>,
        copy: Option<bool>,
    ) -> PyResult<Object<'py>> {
        if copy == Some(true) || dl_device.is_some_and(|device| device != self.__dlpack_device__())
        {
            return Err(PyBufferError::new_err("a cudashare.Array never copies: take it as it is"));
        }
        let view = self.view()?;
        // DLPack's numbers for the default streams are the driver's, and -1 asks for no ordering.
        if let (Some(gpu), Ok(handle)) = (view.place.gpu(), usize::try_from(stream.unwrap_or(1))) {
            view.order(Choice::Given { handle, ordinal: None }.pick(gpu)?)?;
            streams::keep_alive(view, handle.into_pyobject(py)?.as_any())?;
        }
        let versioned = max_version.is_some_and(|(major, _)| major >= 1);
        dlpack::export(py, &self.handle, &self.layout, versioned)
    }
}
