//! GPUs by UUID, and the scope in which we call the driver.
#![allow(unsafe_code)]

use std::ffi::CStr;
use std::fmt;
use std::marker::PhantomData;
use std::ptr::null_mut;

use cudarc::driver::sys::{CUcontext, CUdevice, CUstreamCaptureMode};

use super::driver::{Driver, call};
use crate::os::PerProcess;
use crate::{Kind, Result};

pub type Uuid = [u8; 16];

/// A GPU that this process can see.
pub struct Gpu {
    pub ordinal: i32,
    pub uuid: Uuid,
    pub(super) device: CUdevice,
    pub(super) driver: &'static Driver,
    /// The primary context, retained on first use and never released.
    context: PerProcess<usize>,
}

impl Gpu {
    pub fn all() -> Result<&'static [Self]> {
        static ALL: PerProcess<Vec<Gpu>> = PerProcess::new();
        let list = || -> Result<Vec<Self>> {
            let (driver, mut count) = (Driver::get()?, 0);
            // SAFETY: it writes one integer.
            unsafe { call!(driver, cuDeviceGetCount(&mut count)) }?;
            let describe = |ordinal| {
                let (mut device, mut uuid) = (0, Uuid::default());
                // SAFETY: each writes the one value that it is given.
                unsafe {
                    call!(driver, cuDeviceGet(&mut device, ordinal))?;
                    call!(driver, cuDeviceGetUuid_v2(&mut uuid, device))?;
                }
                Ok(Self { ordinal, uuid, device, driver, context: PerProcess::new() })
            };
            (0..count).map(describe).collect()
        };
        ALL.get_or_try(list).map(Vec::as_slice)
    }

    pub fn by_ordinal(ordinal: i32) -> Result<&'static Self> {
        let all = Self::all()?;
        all.iter().find(|gpu| gpu.ordinal == ordinal).ok_or_else(|| {
            error!(InvalidArgument, "there is no cuda:{ordinal}; this process sees {}", list(all))
        })
    }

    pub fn by_uuid(uuid: &Uuid) -> Result<&'static Self> {
        let seen = match Self::all() {
            Ok(all) => match all.iter().find(|gpu| gpu.uuid == *uuid) {
                Some(gpu) => return Ok(gpu),
                None => format!(
                    "It sees {}. Add that GPU to CUDA_VISIBLE_DEVICES, or to the container's --gpus.",
                    list(all)
                ),
            },
            Err(cause) if cause.kind == Kind::Resource => return Err(cause),
            Err(cause) => format!("It sees none: {cause}"),
        };
        bail!(Cuda, "the tensor is on {}, which this process cannot see. {seen}", spell_uuid(uuid))
    }

    /// The GPU of the calling thread's context, or else the first.
    pub fn current() -> Result<&'static Self> {
        let (driver, mut device) = (Driver::get()?, 0);
        // SAFETY: it writes one integer, or fails where the thread has no context.
        let _ = unsafe { call!(driver, cuCtxGetDevice(&mut device)) };
        let current = Self::all()?.iter().find(|gpu| gpu.device == device);
        current.map_or_else(|| Self::by_ordinal(0), Ok)
    }

    pub fn name(&self) -> String {
        let mut name = [0; 128];
        // SAFETY: it writes at most that many bytes.
        let _ = unsafe { call!(self.driver, cuDeviceGetName(&mut name, 127, self.device)) };
        CStr::from_bytes_until_nul(&name).unwrap_or_default().to_string_lossy().into()
    }

    pub(super) fn primary_context(&self) -> Result<CUcontext> {
        let retained = self.context.get_or_try(|| {
            let mut context = null_mut();
            // SAFETY: it writes one pointer.
            unsafe { call!(self.driver, cuDevicePrimaryCtxRetain(&mut context, self.device)) }
                .map(|()| context as usize)
        })?;
        Ok(*retained as CUcontext)
    }

    /// Whether cudashare has used it in this process, and so has a context there.
    pub fn is_used(&self) -> bool {
        self.context.get().is_some()
    }

    /// Whether its primary context is this thread's current one.
    pub(super) fn is_current(&self) -> Result<bool> {
        let (primary, mut current) = (self.primary_context()?, null_mut());
        // SAFETY: it writes one pointer.
        unsafe { call!(self.driver, cuCtxGetCurrent(&mut current)) }?;
        Ok(current == primary)
    }

    /// Makes the primary context current until the scope is dropped.
    pub fn enter(&'static self) -> Result<Scope> {
        let (driver, primary, mut current) = (self.driver, self.primary_context()?, null_mut());
        // SAFETY: it writes one pointer.
        unsafe { call!(driver, cuCtxGetCurrent(&mut current)) }?;
        let pushed = current != primary;
        let mut mode = CUstreamCaptureMode::CU_STREAM_CAPTURE_MODE_RELAXED;
        // SAFETY: the context is retained, and the exchange writes the one value that it is given.
        unsafe {
            if pushed {
                call!(driver, cuCtxPushCurrent_v2(primary))?;
            }
            let _ = call!(driver, cuThreadExchangeStreamCaptureMode(&mut mode));
        }
        Ok(Scope {
            gpu: self,
            driver,
            displaced: pushed.then_some(current),
            mode,
            thread: PhantomData,
        })
    }
}

/// As `nvidia-smi -L` and `CUDA_VISIBLE_DEVICES` spell it.
pub fn spell_uuid(uuid: &Uuid) -> String {
    let hex = format!("{:032x}", u128::from_be_bytes(*uuid));
    format!("GPU-{}-{}-{}-{}-{}", &hex[..8], &hex[8..12], &hex[12..16], &hex[16..20], &hex[20..])
}

fn list(gpus: &[Gpu]) -> String {
    gpus.iter().map(|gpu| format!("{gpu:?}")).collect::<Vec<_>>().join(", ")
}

impl PartialEq for Gpu {
    fn eq(&self, other: &Self) -> bool {
        self.ordinal == other.ordinal
    }
}

impl fmt::Debug for Gpu {
    fn fmt(&self, out: &mut fmt::Formatter) -> fmt::Result {
        write!(out, "cuda:{} ({})", self.ordinal, spell_uuid(&self.uuid))
    }
}

/// Proof that a GPU's primary context is current on this thread, in relaxed capture mode, in which
/// our calls cannot break another thread's graph capture. Dropping it restores both.
pub struct Scope {
    pub gpu: &'static Gpu,
    pub(super) driver: &'static Driver,
    /// The thread's own context, or null, where the primary one had to be pushed.
    pub(super) displaced: Option<CUcontext>,
    mode: CUstreamCaptureMode,
    thread: PhantomData<*const ()>,
}

impl Scope {
    /// Waits for all of the current context's work.
    pub fn synchronize(&self) -> Result<()> {
        // SAFETY: it takes no pointers.
        Ok(unsafe { call!(self.driver, cuCtxSynchronize()) }?)
    }
}

impl Drop for Scope {
    fn drop(&mut self) {
        // SAFETY: these undo `enter`, on the same thread.
        unsafe {
            let _ = call!(self.driver, cuThreadExchangeStreamCaptureMode(&mut self.mode));
            if self.displaced.is_some() {
                let _ = call!(self.driver, cuCtxPopCurrent_v2(&mut null_mut()));
            }
        }
    }
}

/// Where memory lies.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Place {
    Host,
    Gpu(&'static Gpu),
}

/// As torch spells it.
impl fmt::Display for Place {
    fn fmt(&self, out: &mut fmt::Formatter) -> fmt::Result {
        match self {
            Self::Host => write!(out, "cpu"),
            Self::Gpu(gpu) => write!(out, "cuda:{}", gpu.ordinal),
        }
    }
}

impl Place {
    /// Reads "cpu", "cuda" or "cuda:N". `current` gives the GPU for the second.
    pub fn parse(text: &str, current: impl FnOnce() -> Result<&'static Gpu>) -> Result<Self> {
        match (text, text.strip_prefix("cuda:").map(str::parse)) {
            ("cpu" | "cpu:0", _) => Ok(Self::Host),
            ("cuda", _) => current().map(Self::Gpu),
            (_, Some(Ok(ordinal))) => Gpu::by_ordinal(ordinal).map(Self::Gpu),
            _ => bail!(
                InvalidArgument,
                "device must be \"cpu\", \"cuda\" or \"cuda:N\", not {text:?}"
            ),
        }
    }

    /// From a GPU's ordinal, or -1 for the CPU.
    pub fn from_ordinal(ordinal: i32) -> Result<Self> {
        if ordinal == -1 { Ok(Self::Host) } else { Gpu::by_ordinal(ordinal).map(Self::Gpu) }
    }

    pub fn ordinal(self) -> i32 {
        self.gpu().map_or(-1, |gpu| gpu.ordinal)
    }

    pub fn gpu(self) -> Option<&'static Gpu> {
        match self {
            Self::Host => None,
            Self::Gpu(gpu) => Some(gpu),
        }
    }
}
