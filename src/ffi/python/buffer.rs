//! Tensors as buffers: `unsafe_buffer`, and what is behind `mpi.buffer`.

use pyo3::prelude::*;
use pyo3::types::PyMemoryView;

use super::Object;
use super::memoryview::{Region, format};
use super::pack::Packer;
use super::streams::Choice;
use crate::copy::{Access, DenseBuffer};

/// Returns a memoryview over a contiguous tensor's own memory, and keeps that memory alive.
///
/// It is for libraries that only pass the pointer on. Reading GPU memory through it crashes, and
/// nothing is ordered. A dtype with no format code, such as bfloat16, appears as unsigned integers.
#[pyfunction]
pub fn unsafe_buffer<'py>(x: &Object<'py>) -> PyResult<Bound<'py, PyMemoryView>> {
    let (layout, storage, _) = Packer::tensor(x, None)?;
    let unsigned = ["B", "H", "I", "L"][layout.dtype.size().ilog2().min(3) as usize];
    let format = format(&layout.dtype).unwrap_or(unsigned);
    Region::of(&DenseBuffer::in_place(layout, storage)?, format)?.into_view(x.py())
}

/// A tensor's bytes, from when they are ready until they are given back.
#[pyclass(module = "cudashare._core", name = "_Buffer")]
pub struct Buffer {
    dense: Option<DenseBuffer>,
    #[pyo3(get)]
    dtype: String,
    #[pyo3(get)]
    itemsize: usize,
    #[pyo3(get)]
    format: Option<&'static str>,
    /// Whether writes reach the tensor only by `give_back`.
    #[pyo3(get)]
    writes_later: bool,
}

#[pymethods]
impl Buffer {
    #[new]
    fn new(
        x: &Object,
        reads: bool,
        writes: bool,
        reaches_gpu: bool,
        stream: Option<&Object>,
    ) -> PyResult<Self> {
        let (layout, storage, choice) = Packer::tensor(x, Some(Choice::new(stream)?))?;
        let (dtype, access) = (layout.dtype.clone(), Access { reads, writes, reaches_gpu });
        let stream = storage.place().gpu().map(|gpu| choice.pick(gpu)).transpose()?;
        let dense = x.py().detach(|| DenseBuffer::lend(layout, storage, stream, access))?;
        Ok(Self {
            dtype: dtype.name().into(),
            itemsize: dtype.size(),
            format: format(&dtype),
            writes_later: dense.is_copy() && dense.writable,
            dense: Some(dense),
        })
    }

    fn view<'py>(&self, py: Python<'py>, format: &str) -> PyResult<Bound<'py, PyMemoryView>> {
        let dense = self.dense.as_ref().ok_or_else(|| error!(InvalidArgument, "it has ended"))?;
        Region::of(dense, format)?.into_view(py)
    }

    /// Ends the loan. Unless `keep` is set, what was written to a copy is lost.
    fn end(&mut self, py: Python, keep: bool) -> PyResult<()> {
        let dense = self.dense.take().filter(|_| keep);
        Ok(py.detach(|| dense.map_or(Ok(()), DenseBuffer::give_back))?)
    }
}
