//! The frameworks that a value can be opened in, and what each cannot represent.

use pyo3::prelude::*;

use super::torch::Torch;
use crate::cuda::Gpu;
use crate::manifest::{Layout, Tree};
use crate::{Result, libtorch};

#[derive(Clone, Copy)]
pub enum Framework {
    Torch(&'static Torch),
    /// One that takes a `cudashare.Array`, by its name.
    Other(&'static str),
}

impl Framework {
    pub fn named(py: Python, name: Option<&str>) -> PyResult<Self> {
        match (name, Torch::get()) {
            (None | Some("torch"), Some(torch)) => return Ok(Self::Torch(torch)),
            (None | Some("dlpack"), _) => return Ok(Self::Other("dlpack")),
            _ => {}
        }
        let Some(name) = ["torch", "numpy", "cupy", "jax"].into_iter().find(|&n| Some(n) == name)
        else {
            let choices = r#""torch", "cupy", "jax", "numpy" or "dlpack""#;
            Err(error!(
                InvalidArgument,
                "framework must be {choices}, not {:?}",
                name.unwrap_or("")
            ))?
        };
        if name == "torch" || py.import(name).is_err() {
            Err(error!(
                Unsupported,
                "framework={name:?} needs {name}, which cannot be imported here"
            ))?;
        }
        Ok(Self::Other(name))
    }

    pub fn accept(self, tree: &Tree, on_gpu: impl Fn(&Layout) -> bool) -> Result<()> {
        let name = match self {
            Self::Torch(torch) => return libtorch::accept(tree, &torch.version, |d| torch.has(d)),
            Self::Other(name) => name,
        };
        for tensor in &tree.tensors {
            let dtype = &tensor.dtype;
            // NumPy and CuPy have DLPack's integers, floats, complex numbers from 64 bits, and bool.
            let classic = dtype
                .dlpack()
                .is_some_and(|d| matches!((d.code, d.bits), (0..=2 | 6, _) | (5, 64..)));
            let lacks = match name {
                _ if tensor.conjugate || tensor.negative => {
                    "torch's lazy conjugate and negative views".into()
                }
                "numpy" if on_gpu(tensor) => "GPU memory".into(),
                "cupy" if !on_gpu(tensor) => "CPU memory".into(),
                "numpy" | "cupy" if !classic => format!("dtype {dtype}"),
                "jax" if dtype.dlpack().is_none() => format!("dtype {dtype}"),
                _ => continue,
            };
            bail!(
                Unsupported,
                "framework={name:?} cannot represent {lacks}. The token is not spent: open it in \
                 another framework."
            );
        }
        Ok(())
    }

    pub fn prepare_cuda(self) -> Result<()> {
        match self {
            Self::Torch(torch) => torch.prepare_cuda(),
            Self::Other(_) => Ok(()),
        }
    }

    pub fn current_gpu(self) -> Result<&'static Gpu> {
        match self {
            Self::Torch(torch) => {
                Gpu::all().and_then(|_| Gpu::by_ordinal(torch.current_ordinal()?))
            }
            Self::Other(_) => Gpu::current(),
        }
    }
}
