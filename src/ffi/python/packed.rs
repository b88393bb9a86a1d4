//! The two ends of a value that travels as a copy, behind `mpi.send`, `recv` and `bcast`.
#![allow(unsafe_code)]

use pyo3::prelude::*;
use pyo3::types::PyMemoryView;

use super::framework::{Framework, place, target};
use super::memoryview::Region;
use super::objects::{Object, Reference, new_bytes, parse};
use super::pack::pack;
use super::unpack::{torch_views, unpack_as};
use crate::Result;
use crate::frontend::{IncomingCopy, Neighbourhood, OutgoingCopy, SharedKeepAlive};
use crate::os::daemon;
use crate::os::room::{self, Meter};
use crate::tensor::Receiver;
use crate::wire::{TENSOR_ROOM, TokenOrName};

#[pyclass(frozen, module = "cudashare._core", name = "_Outgoing")]
pub struct Outgoing(OutgoingCopy);

#[pymethods]
impl Outgoing {
    #[new]
    fn new(x: &Object, stream: Option<&Object>) -> PyResult<Self> {
        let value = pack(x, stream)?;
        Ok(Self(x.py().detach(|| OutgoingCopy::new(value))?))
    }

    #[getter]
    fn size(&self) -> usize {
        self.0.0.size()
    }

    #[getter]
    fn on_gpu(&self) -> bool {
        self.0.0.gpu().is_some()
    }

    fn neighbourhood(&self) -> Neighbourhood {
        self.0.neighbourhood()
    }

    fn stage<'py>(&self, py: Python<'py>) -> PyResult<(Object<'py>, Bound<'py, PyMemoryView>)> {
        let (description, payload) = py.detach(|| self.0.stage())?;
        Ok((new_bytes(py, &description)?.into_any(), Region::bytes(payload).into_view(py)?))
    }

    fn finish(&self, py: Python) -> Result<()> {
        py.detach(|| self.0.finish())
    }
}

/// With the receiver's `types`.
#[pyclass(module = "cudashare._core", name = "_Incoming")]
pub struct Incoming(IncomingCopy<Framework>, bool);

#[pymethods]
impl Incoming {
    #[new]
    fn new(
        py: Python,
        device: Option<&Object>,
        framework: Option<&str>,
        types: bool,
    ) -> PyResult<Self> {
        let target = target(py, framework, None)?;
        Ok(Self(IncomingCopy { device: place(&target, device)?, target, packed: None }, types))
    }

    fn neighbourhood(&self, py: Python, on_gpu: bool) -> Neighbourhood {
        py.detach(|| self.0.neighbourhood(on_gpu))
    }

    fn open(&mut self, token: &Object) -> PyResult<bool> {
        let source = parse(token, TokenOrName::parse)?;
        Ok(token.py().detach(|| self.0.open(&source))?)
    }

    fn expect<'py>(&mut self, py: Python<'py>, text: &[u8]) -> PyResult<Bound<'py, PyMemoryView>> {
        Region::bytes(py.detach(|| self.0.expect(text))?).into_view(py)
    }

    /// Returns a finished copy of the value, which belongs to the caller alone.
    fn unload<'py>(&mut self, py: Python<'py>) -> PyResult<Object<'py>> {
        daemon::protect();
        let ((packed, places), types) = (py.detach(|| self.0.take())?, self.1);
        let (framework, streams) = (self.0.target.format, &|gpu| self.0.stream(gpu));
        if !matches!(framework, Framework::Torch(_)) {
            return unpack_as(py, py.detach(|| packed.unload(&places, streams))?, framework, types);
        }
        // Torch's own allocator makes it an ordinary tensor, which holds no descriptor.
        let (torch, count) = (py.import("cudashare._frameworks.pytorch")?, places.len());
        let (mut storages, mut to) = (room::list(count)?, room::list(count)?);
        let mut meter = Meter::default();
        for (piece, &place) in packed.pieces.iter().zip(&places) {
            let storage = torch.call_method1("allocate", (piece.size(), place.ordinal()))?;
            meter.count(if count > 1 { piece.size() + TENSOR_ROOM } else { 0 }, 0)?;
            to.push((place, storage.call_method0("data_ptr")?.extract()?));
            storages.push(storage);
        }
        room::confirm(packed.tree.room())?;
        let keep_alive =
            SharedKeepAlive::new(storages.iter().cloned().map(Reference::new).collect::<Vec<_>>());
        // SAFETY: each storage has its piece's size.
        py.detach(|| unsafe { packed.copy(&to, keep_alive, streams) })?;
        torch_views(py, packed.tree, &storages, types)
    }
}
