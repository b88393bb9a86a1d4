//! GPUs by UUID, and the scope in which we call the driver.
#![allow(unsafe_code)]

use std::ffi::CStr;
use std::fmt;
use std::marker::PhantomData;
use std::ptr::null_mut;
use std::sync::atomic::{AtomicU8, AtomicU64};

use cudarc::driver::sys::{CUcontext, CUdevice, CUstreamCaptureMode};

use super::driver::{Driver, call};
use super::{Capability, Failure};
use crate::os::PerProcess;
use crate::{Kind, Result};

pub type Uuid = [u8; 16];

static ALL: PerProcess<Vec<Gpu>> = PerProcess::new();

/// A GPU that this process can see.
pub struct Gpu {
    pub ordinal: i32,
    pub uuid: Uuid,
    /// Whether it is an instance of a card, whose other instances are other GPUs.
    is_mig: bool,
    /// The bits of the capabilities that its driver lacks.
    pub(super) lacks: AtomicU8,
    /// The bits of the GPUs that a pattern has reached from it, and of those where one was lost.
    pub(super) sound_peers: AtomicU64,
    pub(super) broken_peers: AtomicU64,
    pub(super) device: CUdevice,
    pub(super) driver: &'static Driver,
    /// The primary context, retained on first use and never released.
    context: PerProcess<usize>,
    /// Our kernel in that context, or why this driver will never load it.
    pub(super) kernel: PerProcess<Result<usize, Failure>>,
}

/// The bits of the capabilities that the driver does not claim for the device.
fn denied(driver: &'static Driver, device: CUdevice) -> u8 {
    let is_set = |&attribute| {
        let mut value = 0;
        // SAFETY: it writes one integer.
        let asked = unsafe { call!(driver, cuDeviceGetAttribute(&mut value, attribute, device)) };
        asked.is_ok() && value != 0
    };
    let lacking = Capability::ALL.into_iter().filter(|one| !one.attributes().iter().all(is_set));
    lacking.fold(driver.lacks, |bits, one| bits | one.bit())
}

impl Gpu {
    pub fn all() -> Result<&'static [Self]> {
        let list = || -> Result<Vec<Self>> {
            let (driver, mut count) = (Driver::get()?, 0);
            // SAFETY: it writes one integer.
            unsafe { call!(driver, cuDeviceGetCount(&mut count)) }?;
            let describe = |ordinal| {
                let (mut device, [mut uuid, mut card]) = (0, [Uuid::default(); 2]);
                // SAFETY: each writes the one value that it is given.
                unsafe {
                    call!(driver, cuDeviceGet(&mut device, ordinal))?;
                    call!(driver, cuDeviceGetUuid_v2(&mut uuid, device))?;
                    call!(driver, cuDeviceGetUuid(&mut card, device))?;
                }
                let (is_mig, lacks) = (uuid != card, AtomicU8::new(denied(driver, device)));
                let (context, (sound_peers, broken_peers)) =
                    (PerProcess::new(), Default::default());
                Ok(Self {
                    ordinal,
                    uuid,
                    is_mig,
                    lacks,
                    sound_peers,
                    broken_peers,
                    device,
                    driver,
                    context,
                    kernel: PerProcess::new(),
                })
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
        let (name, digits) = (spell_uuid(uuid), digits(uuid));
        bail!(
            Cuda,
            "the tensor is on {name} (or, if that is a MIG instance, MIG-{digits}), which this \
             process cannot see. {seen}"
        )
    }

    /// The GPU of the calling thread's context, or else the first.
    pub fn current() -> Result<&'static Self> {
        Self::of_thread()?.map_or_else(|| Self::by_ordinal(0), Ok)
    }

    /// Like `current`, but a thread with no context gets a GPU that the process uses, if it can.
    pub fn at_hand() -> Result<&'static Self> {
        let all = Self::all()?;
        let found = Self::of_thread()?.or_else(|| all.iter().find(|gpu| gpu.has_context()));
        found.map_or_else(|| Self::by_ordinal(0), Ok)
    }

    pub(super) fn of_thread() -> Result<Option<&'static Self>> {
        let (driver, mut device) = (Driver::get()?, -1);
        // SAFETY: it writes one integer, or fails where the thread has no context.
        let _ = unsafe { call!(driver, cuCtxGetDevice(&mut device)) };
        Ok(Self::all()?.iter().find(|gpu| gpu.device == device))
    }

    /// Whether anyone in this process has started its primary context.
    pub fn has_context(&self) -> bool {
        let mut active = 0;
        // SAFETY: it writes two integers.
        let mut ask = || unsafe {
            call!(self.driver, cuDevicePrimaryCtxGetState(self.device, &mut 0, &mut active))
        };
        self.is_used() || ask().is_ok() && active != 0
    }

    /// Runs `work` in the primary context. If that had to be started, it ends again, unless `work`
    /// has entered it for good.
    pub fn try_out<T>(&'static self, work: impl FnOnce(&Scope) -> Result<T>) -> Result<T> {
        let mut context = null_mut();
        // SAFETY: it writes one pointer.
        unsafe { call!(self.driver, cuDevicePrimaryCtxRetain(&mut context, self.device)) }?;
        let result = self.enter_retained(context).and_then(|scope| work(&scope));
        // SAFETY: this undoes the retention, and the context is no longer current.
        let _ = unsafe { call!(self.driver, cuDevicePrimaryCtxRelease_v2(self.device)) };
        result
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
        self.enter_retained(self.primary_context()?)
    }

    #[inline]
    fn enter_retained(&'static self, primary: CUcontext) -> Result<Scope> {
        let (driver, mut current) = (self.driver, null_mut());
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

/// As `nvidia-smi -L` and `CUDA_VISIBLE_DEVICES` spell it. It starts no driver, so it knows a MIG
/// instance only if this process has seen that one.
pub fn spell_uuid(uuid: &Uuid) -> String {
    let is_mig = ALL.get().is_some_and(|all| all.iter().any(|gpu| gpu.uuid == *uuid && gpu.is_mig));
    format!("{}-{}", if is_mig { "MIG" } else { "GPU" }, digits(uuid))
}

fn digits(uuid: &Uuid) -> String {
    let hex = format!("{:032x}", u128::from_be_bytes(*uuid));
    format!("{}-{}-{}-{}-{}", &hex[..8], &hex[8..12], &hex[12..16], &hex[16..20], &hex[20..])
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
