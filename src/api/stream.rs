//! The stream that a call is ordered on, and how long it is kept.
#![allow(unsafe_code)]

use std::ffi::c_void;
use std::fmt;
use std::sync::{Arc, OnceLock};

use crate::cuda::{self, Gpu};
use crate::lease::{Kept, Lease};
use crate::tensor::{Opened, Receiver};
use crate::wire::{Dtype, Layout, Tree};
use crate::{Kind, Result, ops, torch};

/// A CUDA stream of a primary context. The default is each GPU's legacy default stream.
///
/// Work enqueued before a value is shared or sent is seen by work enqueued after it is opened or
/// received, and neither call waits for the GPU. CPU memory ignores its stream.
#[derive(Clone, Default)]
pub struct Stream(Choice);

#[derive(Clone, Default)]
enum Choice {
    #[default]
    Legacy,
    Torch,
    Given(Arc<Given>),
}

struct Given {
    handle: usize,
    /// Where the caller does not say, that of its first use.
    gpu: OnceLock<&'static Gpu>,
    _owner: Box<dyn Send + Sync>,
}

impl Stream {
    /// Torch's current stream at the time of each call, in a process that has loaded libtorch.
    /// A value that this torch could not represent is then refused before it is opened.
    pub fn torch() -> Self {
        Self(Choice::Torch)
    }

    /// A `CUstream` or `cudaStream_t`. `owner` is dropped, on any thread, once cudashare has
    /// finished with the stream. That is later than the last tensor is dropped.
    ///
    /// # Safety
    /// The stream lives as long as `owner`, in the primary context of the GPU that it is used with.
    pub unsafe fn from_raw(handle: *mut c_void, owner: impl Send + Sync + 'static) -> Self {
        Self::given(handle as usize, None, Box::new(owner))
    }

    /// # Safety
    /// As for `from_raw`.
    pub(super) unsafe fn on_gpu(
        gpu: &'static Gpu,
        handle: usize,
        owner: impl Send + Sync + 'static,
    ) -> Self {
        Self::given(handle, Some(gpu), Box::new(owner))
    }

    fn given(handle: usize, gpu: Option<&'static Gpu>, _owner: Box<dyn Send + Sync>) -> Self {
        let gpu = gpu.map_or_else(OnceLock::new, OnceLock::from);
        Self(Choice::Given(Arc::new(Given { handle, gpu, _owner })))
    }

    /// Whether anything else refers to a stream from `from_raw`.
    pub(crate) fn is_in_use(&self) -> bool {
        matches!(&self.0, Choice::Given(given) if Arc::strong_count(given) > 1)
    }

    pub(super) fn is_torch(&self) -> bool {
        matches!(self.0, Choice::Torch)
    }

    pub(super) fn is_same(&self, other: &Self) -> bool {
        match (&self.0, &other.0) {
            (Choice::Given(one), Choice::Given(other)) => Arc::ptr_eq(one, other),
            (one, other) => std::mem::discriminant(one) == std::mem::discriminant(other),
        }
    }

    pub(super) fn pick(&self, gpu: &'static Gpu) -> Result<cuda::Stream> {
        match &self.0 {
            Choice::Legacy => Ok(cuda::Stream::legacy(gpu)),
            Choice::Torch => ops::shim()?.current_stream(gpu),
            Choice::Given(given) => {
                // The null, legacy and per-thread handles mean something on every GPU.
                let own = if given.handle > 2 { *given.gpu.get_or_init(|| gpu) } else { gpu };
                if own != gpu {
                    bail!(
                        InvalidArgument,
                        "the stream is on cuda:{} and a tensor is on cuda:{}. Pass a stream of \
                         the tensor's GPU, or the default stream.",
                        own.ordinal,
                        gpu.ordinal
                    );
                }
                // SAFETY: the caller, and each lease that uses it, keeps its owner.
                Ok(unsafe { cuda::Stream::new(gpu, given.handle) })
            }
        }
    }

    /// Keeps the stream until the lease ends.
    pub(super) fn keep(&self, lease: &Lease) -> Result<()> {
        match &self.0 {
            Choice::Given(given) if given.gpu.get().is_some() => {
                lease.keep_owner(Arc::as_ptr(given) as usize, || Box::new(Arc::clone(given)))
            }
            _ => Ok(()),
        }
    }

    /// Keeps the stream for as long as a value that was opened on it.
    #[inline]
    pub(super) fn keep_for(&self, opened: &Opened) -> Result<()> {
        // The views of one value have one lease.
        match (&self.0, opened.views.first()) {
            (Choice::Given(_), Some(view)) if !view.lease.streams().is_empty() => {
                self.keep(&view.lease)
            }
            _ => Ok(()),
        }
    }

    /// A call that fails half way leaves a lease on the stream. This queues another behind it.
    #[inline]
    pub(super) fn outlast<T>(&self, result: Result<T>) -> Result<T> {
        if let (Err(error), Choice::Given(given)) = (&result, &self.0)
            && let Some(gpu) = given.gpu.get().filter(|_| error.kind != Kind::Timeout)
        {
            let lease = Lease::new(Kept::default());
            lease.use_on(self.pick(gpu)?);
            self.keep(&lease)?;
        }
        result
    }
}

/// Opens values on a stream.
pub(super) struct On<'a>(pub &'a Stream);

impl Receiver for On<'_> {
    fn accept(&self, tree: &Tree, _: &dyn Fn(&Layout) -> bool) -> Result<()> {
        if self.0.is_torch() {
            let shim = ops::shim()?;
            return torch::accept(tree, &shim.torch.version, |dtype| shim.has(dtype));
        }
        match tree.tensors.iter().find(|tensor| matches!(tensor.dtype, Dtype::Later(_))) {
            Some(Layout { dtype, .. }) => {
                bail!(Unsupported, "this value has dtype {dtype}, which needs a later cudashare.")
            }
            None => Ok(()),
        }
    }

    fn stream(&self, gpu: &'static Gpu) -> Result<cuda::Stream> {
        self.0.pick(gpu)
    }
}

impl fmt::Debug for Stream {
    fn fmt(&self, out: &mut fmt::Formatter) -> fmt::Result {
        match &self.0 {
            Choice::Legacy => write!(out, "Stream(default)"),
            Choice::Torch => write!(out, "Stream(torch's current)"),
            Choice::Given(given) => write!(out, "Stream({:#x})", given.handle),
        }
    }
}
