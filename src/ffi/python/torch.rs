//! The torch that Python has imported, with its shim if there is one.
#![allow(unsafe_code)]

use std::sync::OnceLock;

use pyo3::prelude::*;
use pyo3::types::{PyString, PyType};

use crate::cuda::{Gpu, or_shortage};
use crate::frontend::TorchRuntime;
use crate::os::PerProcess;
use crate::torch::{self, Pin, Shim, loaded_symbol};
use crate::wire::{Dtype, Tree};
use crate::{Kind, Result, ops};

/// `THPVariable_Wrap`, by reference and, in older releases, by value.
const WRAP: [&str; 2] =
    ["_Z16THPVariable_WrapRKN2at10TensorBaseE", "_Z16THPVariable_WrapN2at10TensorBaseE"];

static TORCH: OnceLock<Torch> = OnceLock::new();
static STARTED: PerProcess<()> = PerProcess::new();

pub struct Torch {
    pub tensor: Py<PyType>,
    parameter: Py<PyType>,
    pub module: Py<PyType>,
    /// The name `_cdata`. PyO3's `intern!` would take a lock that a forked child can inherit.
    pub cdata: Py<PyString>,
    pub version: String,
    dtypes: Vec<Dtype>,
    /// The shim and the address of `THPVariable_Wrap`. Without them, tensors go through DLPack.
    pub direct: Option<(&'static Shim, usize)>,
}

impl Torch {
    pub fn get() -> Option<&'static Self> {
        TORCH.get()
    }

    /// Whether it is a tensor or a parameter, and of no subclass.
    pub fn is_plain(&self, x: &Bound<PyAny>) -> bool {
        [&self.tensor, &self.parameter]
            .iter()
            .any(|class| class.as_ptr().cast() == x.get_type_ptr())
    }

    pub fn runtime() -> Option<&'static dyn TorchRuntime> {
        Self::get().map(|torch| torch as _)
    }

    fn cuda<T: for<'a, 'py> FromPyObject<'a, 'py, Error = PyErr>>(
        &self,
        function: &str,
    ) -> Result<T> {
        Python::try_attach(|py| py.import("torch.cuda")?.call_method0(function)?.extract())
            .ok_or_else(|| error!(Closed, "Python is exiting"))?
            .map_err(|why| {
                or_shortage(error!(Cuda, "torch {} cannot use the GPU: {why}", self.version))
            })
    }
}

impl TorchRuntime for Torch {
    fn accept(&self, tree: &Tree) -> Result<()> {
        torch::accept(tree, &self.version, |dtype| {
            self.direct.map_or_else(|| self.dtypes.contains(dtype), |(shim, _)| shim.has(dtype))
        })
    }

    /// `from_blob` skips torch's lazy initialisation, which also applies a pending seed.
    fn prepare(&self, gpu: Option<&'static Gpu>) -> Result<&'static Gpu> {
        let Some(gpu) = gpu else {
            return Gpu::all().and_then(|_| Gpu::by_ordinal(self.cuda("current_device")?));
        };
        if STARTED.get().is_none() {
            // Whatever torch does to the current context happens to one that is popped again.
            let _scope = gpu.enter()?;
            self.cuda::<Option<i32>>("init")?;
            STARTED.get_or(|| ());
        }
        Ok(gpu)
    }

    fn has_started(&self) -> Result<bool> {
        Ok(STARTED.get().is_some() || self.cuda("is_initialized")?)
    }
}

/// Loads the shim for the imported torch. Returns why there is none, if there is none.
#[pyfunction]
pub fn _use_torch(
    tensor: Bound<PyType>,
    version: String,
    dtypes: Vec<String>,
) -> PyResult<Option<String>> {
    let shim = match tensor.py().detach(ops::shim) {
        Err(error) if error.kind == Kind::Interrupted => return Err(error.into()),
        other => other,
    };
    let wrap = WRAP.iter().find_map(|name| loaded_symbol("libtorch_python.so", name));
    let direct = shim.as_ref().ok().copied().zip(wrap.map(|wrap| wrap as usize));
    let dtypes = dtypes.iter().filter_map(|name| Dtype::from_name(name)).collect();
    let cdata = PyString::intern(tensor.py(), "_cdata").unbind();
    let nn = tensor.py().import("torch.nn")?;
    let class = |name| PyResult::Ok(nn.getattr(name)?.cast_into()?.unbind());
    let (parameter, module) = (class("Parameter")?, class("Module")?);
    TORCH.get_or_init(|| Torch {
        tensor: tensor.unbind(),
        parameter,
        module,
        cdata,
        version,
        dtypes,
        direct,
    });
    Ok(shim.err().map(|error| error.message))
}

/// Keeps the bytes that an `UntypedStorage` has now, where there is no shim to do it.
#[pyclass(frozen, module = "cudashare._core")]
pub struct _Pin {
    _pin: Option<Pin>,
    /// Dropped after the pin, which needs it.
    _storage: Py<PyAny>,
}

#[pymethods]
impl _Pin {
    #[new]
    fn new(storage: Bound<PyAny>, address: usize, size: usize, on_gpu: bool) -> PyResult<Self> {
        let inner = storage.getattr("_cdata")?.extract()?;
        // SAFETY: `_cdata` is the address of the `StorageImpl` that the object keeps alive.
        let pin = unsafe { Pin::new(inner, &(address..address + size), on_gpu) }?;
        Ok(Self { _pin: pin, _storage: storage.unbind() })
    }

    /// Whether the `StorageImpl` at that address has a deleter of ours.
    #[staticmethod]
    fn is_on(storage: usize) -> bool {
        // SAFETY: the one caller passes on what torch is about to use as such.
        unsafe { Pin::is_on(storage) }
    }

    /// Ends the pins on the `StorageImpl` at that address.
    #[staticmethod]
    fn waive(storage: usize) {
        // SAFETY: the one caller passes on what torch is about to use as such.
        unsafe { Pin::waive(storage) }
    }
}
