//! Switches the thread's GPU for a framework.

use pyo3::prelude::*;
use pyo3::types::PyTuple;

use crate::Result;
use crate::cuda::{Gpu, Pushed};

/// Unlike a framework's own `with`, leaving it starts no context on the GPU that was current.
#[pyclass(unsendable, module = "cudashare._core")]
pub struct _OnGpu {
    gpu: &'static Gpu,
    pushed: Option<Pushed>,
}

#[pymethods]
impl _OnGpu {
    #[new]
    fn new(py: Python, ordinal: i32) -> Result<Self> {
        let gpu = Gpu::by_ordinal(ordinal)?;
        if !gpu.has_context() {
            py.detach(|| gpu.enter().map(drop))?;
        }
        Ok(Self { gpu, pushed: None })
    }

    fn __enter__(&mut self) -> Result<()> {
        self.gpu.make_current().map(|pushed| self.pushed = pushed)
    }

    #[pyo3(signature = (*_details))]
    fn __exit__(&mut self, _details: &Bound<PyTuple>) {
        self.pushed = None;
    }
}
