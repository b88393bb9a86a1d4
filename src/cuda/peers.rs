//! Whether bytes really pass between two GPUs. Under PCI ACS or an IOMMU a driver may offer peer
//! access that loses them, with no error.
#![allow(unsafe_code)]

use std::ptr::null_mut;
use std::sync::atomic::Ordering;

use cudarc::driver::sys::{CUpointer_attribute, CUstream, CUstream_flags};

use super::driver::call;
use super::{Capability, Chunk, Gpu, Scope, VmmMapping, VmmScope, vmm};
use crate::Result;
use crate::os::{debug, now};

const SIZE: usize = 1 << 16;

/// A stream that waits for no other. Each of its calls ends with a read, which waits for it alone.
struct Probe(&'static Gpu, CUstream);

impl Probe {
    fn new(gpu: &'static Gpu) -> Result<Self> {
        let (scope, mut stream) = (gpu.enter()?, null_mut());
        let flags = CUstream_flags::CU_STREAM_NON_BLOCKING as u32;
        // SAFETY: it writes one pointer.
        unsafe { call!(scope.driver, cuStreamCreate(&mut stream, flags)) }?;
        Ok(Self(gpu, stream))
    }

    /// Writes any `bytes` to the first address, copies along the `path`, and reads its last.
    fn run(&self, bytes: Option<&[u8; SIZE]>, path: &[usize]) -> Result<Vec<u8>> {
        let (scope, stream, mut found) = (self.0.enter()?, self.1, vec![0; SIZE]);
        let (driver, first, last) = (scope.driver, path[0] as u64, path[path.len() - 1] as u64);
        // SAFETY: each address has `SIZE` bytes, and the driver is through with pageable memory on
        // return.
        unsafe {
            if let Some(bytes) = bytes {
                call!(driver, cuMemcpyHtoDAsync_v2(first, bytes.as_ptr(), SIZE, stream))?;
            }
            for step in path.windows(2) {
                call!(driver, cuMemcpyDtoDAsync_v2(step[1] as u64, step[0] as u64, SIZE, stream))?;
            }
            call!(driver, cuMemcpyDtoHAsync_v2(found.as_mut_ptr(), last, SIZE, stream))?;
        }
        Ok(found)
    }
}

impl Drop for Probe {
    fn drop(&mut self) {
        if let Ok(scope) = self.0.enter() {
            // SAFETY: we own the stream.
            let _ = unsafe { call!(scope.driver, cuStreamDestroy_v2(self.1)) };
        }
    }
}

/// Bytes that no earlier check has left in memory.
fn pattern() -> Box<[u8; SIZE]> {
    let seed = now().to_le_bytes();
    let bytes: Vec<_> = (0..SIZE).map(|at| seed[at % 8] ^ (at % 251) as u8).collect();
    bytes.try_into().expect("it has that size")
}

/// Unlike an ordinary allocation, it needs no context, and freeing it waits for nothing.
fn scratch(gpu: &'static Gpu) -> Result<VmmMapping> {
    let scope = VmmScope::new(gpu)?;
    let chunk = Chunk::create(&scope, 2 * SIZE)?;
    let chunk = chunk.ok_or_else(|| gpu.lacking(Capability::Vmm, "check its peers"))?;
    Ok(VmmMapping::new(&scope, &[chunk], true)?)
}

impl Gpu {
    /// Has this GPU write a pattern to the other and read one from it. An error leaves it open. A
    /// pair that fails has no peer access from then on.
    ///
    /// It makes a context on this GPU only. The other looks at its own end, if it has one.
    pub fn check_peer(&'static self, other: &'static Self) -> Result<bool> {
        let scope = self.enter()?;
        let memory = (scratch(other)?, scratch(self)?);
        let (far, near) = (memory.0.range.start, memory.1.range.start);
        if !scope.has_access(far) {
            bail!(Cuda, "the driver gave {self:?} no access to {other:?}");
        }
        let here = Probe::new(self)?;
        let there = other.has_context().then(|| Probe::new(other)).transpose()?;
        let exchange = || -> Result<bool> {
            let (out, back) = (pattern(), pattern());
            let returned = here.run(Some(&out), &[near, far, near + SIZE])? == *out;
            let Some(there) = there.as_ref().filter(|_| returned) else { return Ok(returned) };
            Ok(there.run(None, &[far])? == *out
                && there.run(Some(&back), &[far])? == *back
                && here.run(None, &[far, near])? == *back)
        };
        // After an error a copy may be in flight.
        let is_sound = exchange().inspect_err(|_| std::mem::forget(memory)).unwrap_or(false);
        if is_sound {
            // Relaxed: a thread that misses it checks again.
            self.sound_peers.fetch_or(other.bit(), Ordering::Relaxed);
        } else {
            debug!("bytes do not pass between {self:?} and {other:?}, so they are no peers");
            vmm::separate(self, other);
        }
        Ok(is_sound)
    }

    /// Whether it can reach the other, and a check has shown that. The first call makes the check.
    pub fn trusts(&'static self, other: &'static Self) -> bool {
        self.can_reach(other)
            && (self.sound_peers.load(Ordering::Relaxed) & other.bit() != 0
                || self.check_peer(other).unwrap_or(false))
    }
}

impl Scope {
    fn has_access(&self, address: usize) -> bool {
        let (mut flags, name) = (0u64, CUpointer_attribute::CU_POINTER_ATTRIBUTE_ACCESS_FLAGS);
        let out = (&raw mut flags).cast();
        // SAFETY: it writes at most 8 bytes.
        let asked = unsafe { call!(self.driver, cuPointerGetAttribute(out, name, address as u64)) };
        asked.is_ok() && flags != 0
    }

    /// Whether this GPU's work can touch that address of another's, as it is mapped now.
    pub(super) fn reaches(&self, other: &'static Gpu, address: usize) -> bool {
        // The check comes first, since the driver's own copy may also take the direct way.
        self.gpu.trusts(other) && self.has_access(address)
    }
}
