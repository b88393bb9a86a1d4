//! What a GPU's driver can do, and which other GPUs can reach its memory. Asking makes no context.
#![allow(unsafe_code)]

use std::sync::atomic::Ordering;

use cudarc::driver::sys::CUresult;

use super::driver::call;
use super::{Capability, Failure, Gpu};
use crate::Error;
use crate::os::PerProcess;

/// Without NVSwitch a GPU has no more peers than this, in all of the machine's processes together.
const MAX_PEERS: usize = 8;

/// Whether `CUDASHARE_PEERS=0` is set.
pub fn peers_are_off() -> bool {
    static OFF: PerProcess<bool> = PerProcess::new();
    *OFF.get_or(|| std::env::var("CUDASHARE_PEERS").is_ok_and(|value| value.trim() == "0"))
}

impl Gpu {
    pub fn has(&self, capability: Capability) -> bool {
        // Relaxed: a thread that misses a loss makes the call, and learns it too.
        self.lacks.load(Ordering::Relaxed) & capability.bit() == 0
    }

    pub(super) fn lose(&self, capability: Capability) {
        self.lacks.fetch_or(capability.bit(), Ordering::Relaxed);
    }

    /// Makes a call that needs the capability, or gives `None`. Some drivers claim one that they
    /// lack, so a call that is not supported has the last word.
    #[inline]
    pub(super) fn attempt<T>(
        &self,
        capability: Capability,
        call: impl FnOnce() -> Result<T, Failure>,
    ) -> Result<Option<T>, Failure> {
        match self.has(capability).then(call).transpose() {
            Err(failure) if failure.is(CUresult::CUDA_ERROR_NOT_SUPPORTED) => {
                self.lose(capability);
                Ok(None)
            }
            other => other,
        }
    }

    /// Whether its streams can write and await the words of a fence page.
    pub fn reaches_fences(&self) -> bool {
        self.has(Capability::Registration) && self.has(Capability::StreamOps)
    }

    /// The refusal of `what`, which needs that capability.
    pub fn lacking(&self, capability: Capability, what: &str) -> Error {
        let ordinal = self.ordinal;
        error!(Unsupported, "the driver of cuda:{ordinal} lacks {capability}, so it cannot {what}.")
    }

    /// Its bit in a set of peers. Beyond 64 GPUs there is none, and so no peer access.
    pub(super) fn bit(&self) -> u64 {
        1u64.checked_shl(self.ordinal as u32).unwrap_or(0)
    }

    /// Whether this GPU can be given access to the other's memory, as far as is known.
    pub fn can_reach(&self, other: &Self) -> bool {
        // Acquire pairs with `vmm::separate`.
        if peers_are_off() || other.bit() & !self.broken_peers.load(Ordering::Acquire) == 0 {
            return false;
        }
        let mut can = 0;
        // SAFETY: it writes one integer.
        let asked = unsafe {
            call!(self.driver, cuDeviceCanAccessPeer(&mut can, self.device, other.device))
        };
        self != other && asked.is_ok() && can != 0
    }

    /// The GPUs that a new mapping of its memory is opened to. No one tells us when the process
    /// starts to use one, so these are all that can reach it, unless they are too many.
    pub fn peers(&self) -> Vec<&'static Self> {
        let all = Self::all().unwrap_or_default();
        let mut peers: Vec<_> = all.iter().filter(|other| other.can_reach(self)).collect();
        if peers.len() > MAX_PEERS {
            peers.retain(|peer| peer.has_context());
        }
        peers
    }
}
