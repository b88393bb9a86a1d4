//! The frameworks that a value can be opened in, and what each cannot represent.

use pyo3::prelude::*;

use super::streams::Choice;
use super::torch::Torch;
use super::{Object, adapters};
use crate::cuda::{Gpu, Place, Stream};
use crate::os::trace::step;
use crate::tensor::Receiver;
use crate::wire::{Layout, Tree};
use crate::{Result, torch};

#[derive(Clone, Copy)]
pub enum Framework {
    Torch(&'static Torch),
    /// One that takes a `cudashare.Array`, by its name.
    Other(&'static str),
}

impl Framework {
    fn named(py: Python, name: Option<&str>) -> PyResult<Self> {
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

    fn accept(self, tree: &Tree, on_gpu: &dyn Fn(&Layout) -> bool) -> Result<()> {
        let name = match self {
            Self::Torch(torch) => return torch::accept(tree, &torch.version, |d| torch.has(d)),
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
                "jax" if !super::unpack::is_compact(tensor) => {
                    "a view with gaps, repeats or negative strides".into()
                }
                _ => continue,
            };
            bail!(
                Unsupported,
                "framework={name:?} cannot represent {lacks}. Open it in another framework."
            );
        }
        Ok(())
    }
}

/// A framework, and the stream that the caller chose.
pub struct Target {
    pub framework: Framework,
    choice: Choice,
}

impl Target {
    pub fn new(py: Python, framework: Option<&str>, stream: Option<&Object>) -> PyResult<Self> {
        Ok(Self { framework: Framework::named(py, framework)?, choice: Choice::new(stream)? })
    }

    /// Reads a `device` argument.
    pub fn place(&self, device: &Object) -> PyResult<Place> {
        let name: String = match device.extract() {
            Ok(name) => name,
            Err(_) => adapters(device.py())?.call_method1("device_name", (device,))?.extract()?,
        };
        Ok(device.py().detach(|| Place::parse(&name, || self.current_gpu()))?)
    }

    pub fn current_gpu(&self) -> Result<&'static Gpu> {
        match self.framework {
            Framework::Torch(torch) => {
                Gpu::all().and_then(|_| Gpu::by_ordinal(torch.current_ordinal()?))
            }
            Framework::Other(_) => Gpu::current(),
        }
    }
}

impl Receiver for Target {
    fn accept(&self, tree: &Tree, on_gpu: &dyn Fn(&Layout) -> bool) -> Result<()> {
        self.framework.accept(tree, on_gpu)
    }

    fn stream(&self, gpu: &'static Gpu) -> Result<Stream> {
        match self.framework {
            Framework::Torch(torch) => {
                torch.prepare_cuda(gpu)?;
                // Deleters note torch's stream only once it has been read, so read it in any case.
                step("the core");
                let current = torch::stream::current(gpu);
                step("torch's current stream");
                if self.choice == Choice::Default { current } else { self.choice.pick(gpu) }
            }
            Framework::Other(_) => self.choice.pick(gpu),
        }
    }
}
