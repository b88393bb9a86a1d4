//! The torch that Python has imported, with its shim if there is one.

use std::sync::OnceLock;

use pyo3::prelude::*;
use pyo3::types::{PyString, PyType};

use crate::cuda::Gpu;
use crate::os::PerProcess;
use crate::torch::{Shim, loaded_symbol};
use crate::wire::Dtype;
use crate::{Kind, Result, ops};

/// `THPVariable_Wrap`, by reference and, in older releases, by value.
const WRAP: [&str; 2] =
    ["_Z16THPVariable_WrapRKN2at10TensorBaseE", "_Z16THPVariable_WrapN2at10TensorBaseE"];

static TORCH: OnceLock<Torch> = OnceLock::new();

pub struct Torch {
    pub tensor: Py<PyType>,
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

    pub fn has(&self, dtype: &Dtype) -> bool {
        self.direct.map_or_else(|| self.dtypes.contains(dtype), |(shim, _)| shim.has(dtype))
    }

    fn cuda<T: for<'a, 'py> FromPyObject<'a, 'py, Error = PyErr>>(
        &self,
        function: &str,
    ) -> Result<T> {
        Python::attach(|py| py.import("torch.cuda")?.call_method0(function)?.extract())
            .map_err(|why| error!(Cuda, "torch {} cannot use the GPU: {why}", self.version))
    }

    /// `from_blob` skips torch's lazy initialisation, which also applies a pending seed.
    pub fn prepare_cuda(&self, gpu: &'static Gpu) -> Result<()> {
        static READY: PerProcess<()> = PerProcess::new();
        if READY.get().is_none() {
            // Whatever torch does to the current context happens to one that is popped again.
            let _scope = gpu.enter()?;
            self.cuda::<Option<i32>>("init")?;
            READY.get_or(|| ());
        }
        Ok(())
    }

    pub fn current_ordinal(&self) -> Result<i32> {
        self.cuda("current_device")
    }

    pub fn uses_cuda(&self) -> Result<bool> {
        self.cuda("is_initialized")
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
    let module = tensor.py().import("torch.nn")?.getattr("Module")?.cast_into()?.unbind();
    TORCH.get_or_init(|| Torch { tensor: tensor.unbind(), module, cdata, version, dtypes, direct });
    Ok(shim.err().map(|error| error.message))
}
