//! The two ends of a value that travels as a copy, behind `mpi.send`, `recv` and `bcast`.
#![allow(unsafe_code)]

use pyo3::prelude::*;
use pyo3::types::{PyBytes, PyMemoryView};

use super::framework::{Framework, Target};
use super::memoryview::Region;
use super::pack::{Packer, Reference};
use super::streams::Choice;
use super::unpack::{torch_views, unpack};
use super::{Object, parse};
use crate::copy::{PackedValue, Piece};
use crate::cuda::{Gpu, Place};
use crate::lease::SharedKeepAlive;
use crate::peer::directory::Directory;
use crate::tensor::{Receiver, Untyped};
use crate::wire::TokenOrName;
use crate::{Result, share};

/// Equal for the processes of one machine that can share memory of that GPU.
fn neighbourhood(gpu: Option<&'static Gpu>) -> Option<(u32, Option<[u8; 16]>)> {
    Some((Directory::get().ok()?.identity(), gpu.map(|gpu| gpu.uuid)))
}

#[pyclass(frozen, module = "cudashare._core", name = "_Outgoing")]
pub struct Outgoing {
    packed: PackedValue,
    choice: Choice,
}

#[pymethods]
impl Outgoing {
    #[new]
    fn new(x: &Object, stream: Option<&Object>) -> PyResult<Self> {
        let (value, choice) = Packer::pack(x, Choice::new(stream)?)?;
        Ok(Self { packed: x.py().detach(|| PackedValue::of(value))?, choice })
    }

    #[getter]
    fn size(&self) -> usize {
        self.packed.size()
    }

    #[getter]
    fn on_gpu(&self) -> bool {
        self.packed.gpu().is_some()
    }

    fn neighbourhood(&self) -> Option<(u32, Option<[u8; 16]>)> {
        neighbourhood(self.packed.gpu())
    }

    /// The description, and a finished copy of the bytes.
    fn stage<'py>(
        &self,
        py: Python<'py>,
    ) -> PyResult<(Bound<'py, PyBytes>, Bound<'py, PyMemoryView>)> {
        let description = PyBytes::new(py, &self.packed.description()?);
        let payload = py.detach(|| self.packed.payload(&|gpu| self.choice.pick(gpu)))?;
        Ok((description, Region::bytes(payload).into_view(py)?))
    }

    /// Waits for the streams that the value is ordered on.
    fn finish(&self, py: Python) -> PyResult<()> {
        Ok(py.detach(|| self.packed.finish(&|gpu| self.choice.pick(gpu)))?)
    }
}

/// A receiver's wishes, and then the value that has come for it.
#[pyclass(module = "cudashare._core", name = "_Incoming")]
pub struct Incoming {
    target: Target,
    /// `None` sends GPU memory to the current GPU, and leaves CPU memory there.
    device: Option<Place>,
    packed: Option<PackedValue>,
}

impl Incoming {
    fn gpu_place(&self) -> Result<Place> {
        self.device.map_or_else(|| self.target.current_gpu().map(Place::Gpu), Ok)
    }

    fn places(&self, packed: &PackedValue) -> Result<Vec<Place>> {
        let from_gpu = packed.pieces.iter().any(|piece| piece.from_gpu);
        let gpu = from_gpu.then(|| self.gpu_place()).transpose().map_err(|why| {
            error!(Cuda, "this value was sent from a GPU: receive it with device=\"cpu\". {why}")
        })?;
        let place = |piece: &Piece| gpu.filter(|_| piece.from_gpu).or(self.device);
        Ok(packed.pieces.iter().map(|piece| place(piece).unwrap_or(Place::Host)).collect())
    }
}

#[pymethods]
impl Incoming {
    #[new]
    fn new(py: Python, device: Option<&Object>, framework: Option<&str>) -> PyResult<Self> {
        let target = Target::new(py, framework, None)?;
        let device = device.map(|device| target.place(device)).transpose()?;
        Ok(Self { device, target, packed: None })
    }

    /// That of where it wants the value. `None` if it has no GPU for it.
    fn neighbourhood(&self, py: Python, on_gpu: bool) -> Option<(u32, Option<[u8; 16]>)> {
        let place = if on_gpu { Some(py.detach(|| self.gpu_place()).ok()?) } else { self.device };
        neighbourhood(place.and_then(Place::gpu))
    }

    /// Opens the token, or says that it cannot. After `False` the token is not spent.
    fn open(&mut self, token: &Object) -> PyResult<bool> {
        let (py, source) = (token.py(), parse(token, TokenOrName::parse)?);
        // It is opened only to be copied, so the framework has no say yet.
        match py.detach(|| share::open(&source, None, &Untyped(&|gpu| self.target.stream(gpu)))) {
            Ok(opened) => self.packed = Some(py.detach(|| PackedValue::opened(opened))?),
            Err(error) if error.kind == crate::Kind::Interrupted => Err(error)?,
            Err(_) => return Ok(false),
        }
        Ok(true)
    }

    /// Returns the room for the payload that goes with a description.
    fn expect<'py>(
        &mut self,
        py: Python<'py>,
        description: &[u8],
    ) -> PyResult<Bound<'py, PyMemoryView>> {
        let gpu = || self.gpu_place().ok()?.gpu();
        let (packed, payload) = py.detach(|| PackedValue::announced(description, gpu))?;
        self.packed = Some(packed);
        Region::bytes(payload).into_view(py)
    }

    /// Returns a finished copy of the value, which belongs to the caller alone.
    fn unload<'py>(&mut self, py: Python<'py>) -> PyResult<Object<'py>> {
        let packed = self.packed.take().ok_or_else(|| error!(InvalidArgument, "nothing came"))?;
        let (target, places) = (&self.target, py.detach(|| self.places(&packed))?);
        target.accept(&packed.tree, &|tensor| places[tensor.storage as usize] != Place::Host)?;
        let streams = &|gpu| target.stream(gpu);
        if !matches!(target.framework, Framework::Torch(_)) {
            return unpack(py, py.detach(|| packed.unload(&places, streams))?, target.framework);
        }
        // Torch's own allocator makes it an ordinary tensor, which holds no descriptor.
        let (torch, mut storages, mut to) = (py.import("cudashare._torch")?, vec![], vec![]);
        for (piece, &place) in packed.pieces.iter().zip(&places) {
            let storage = torch.call_method1("allocate", (piece.size(), place.ordinal()))?;
            to.push((place, storage.call_method0("data_ptr")?.extract()?));
            storages.push(storage);
        }
        let keep_alive =
            SharedKeepAlive::new(storages.iter().cloned().map(Reference::new).collect::<Vec<_>>());
        // SAFETY: each storage has its piece's size.
        py.detach(|| unsafe { packed.copy(&to, keep_alive, streams) })?;
        torch_views(py, packed.tree, &storages)
    }
}
