//! The `stream` argument.
#![allow(unsafe_code)]

use pyo3::prelude::*;

use super::pack::Reference;
use super::{Object, adapters};
use crate::cuda::{Gpu, Stream};
use crate::tensor::View;
use crate::{Result, torch};

#[derive(Clone, Copy, PartialEq)]
pub enum Choice {
    /// The legacy default stream. Other frameworks are ordered with it through DLPack.
    Default,
    /// Torch's current stream. Torch has initialised its CUDA by the time that this is picked.
    Torch,
    Given {
        handle: usize,
        ordinal: Option<i32>,
    },
}

impl Choice {
    pub fn new(stream: Option<&Object>) -> PyResult<Self> {
        let Some(stream) = stream else { return Ok(Self::Default) };
        let (handle, ordinal) =
            adapters(stream.py())?.call_method1("stream_handle", (stream,))?.extract()?;
        Ok(Self::Given { handle, ordinal })
    }

    pub fn or_torch(self) -> Self {
        if self == Self::Default { Self::Torch } else { self }
    }

    pub fn pick(self, gpu: &'static Gpu) -> Result<Stream> {
        match self {
            Self::Default => Ok(Stream::legacy(gpu)),
            Self::Torch => torch::stream::current(gpu),
            Self::Given { ordinal: Some(ordinal), .. } if ordinal != gpu.ordinal => bail!(
                InvalidArgument,
                "the stream is on cuda:{ordinal} and a tensor is on cuda:{}. Pass a stream of the \
                 tensor's GPU, or none to use each GPU's current stream.",
                gpu.ordinal
            ),
            // SAFETY: `keep_alive` keeps a stream object. A bare handle is the caller's to keep.
            Self::Given { handle, .. } => Ok(unsafe { Stream::new(gpu, handle) }),
        }
    }
}

/// Keeps a stream from being destroyed before the lease ends.
pub fn keep_alive(view: &View, stream: &Object) -> PyResult<()> {
    let owned = adapters(stream.py())?.call_method1("stream_owner", (stream,))?;
    if let Some((handle, owner)) = owned.extract()? {
        view.lease.keep_owner(handle, || Reference::new(owner))?;
    }
    Ok(())
}
