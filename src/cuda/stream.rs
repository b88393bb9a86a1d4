//! Streams, which the caller owns, and events, which we own.
#![allow(unsafe_code)]

use std::ptr::null_mut;

use cudarc::driver::sys::{
    CUevent, CUevent_flags, CUresult, CUstream, CUstream_flags, CUstreamWaitValue_flags,
};

use super::driver::call;
use super::{Failure, Gpu, Scope};
use crate::Result;
use crate::os::Patience;

const LEGACY: usize = 1;
const PER_THREAD: usize = 2;

/// A stream of a GPU's primary context.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Stream {
    pub gpu: &'static Gpu,
    handle: usize,
}

/// Turns a query's "not ready" into `false`.
fn ready(result: Result<(), Failure>) -> Result<bool> {
    match result {
        Err(failure) if failure.is(CUresult::CUDA_ERROR_NOT_READY) => Ok(false),
        other => Ok(other.map(|()| true)?),
    }
}

impl Stream {
    /// # Safety
    /// `handle` is 0, 1, 2 or a stream of that GPU which outlives every use of the result.
    pub unsafe fn new(gpu: &'static Gpu, handle: usize) -> Self {
        Self { gpu, handle: handle.max(LEGACY) }
    }

    pub fn legacy(gpu: &'static Gpu) -> Self {
        Self { gpu, handle: LEGACY }
    }

    /// A stream that covers this one's work and means the same on every thread.
    pub fn for_any_thread(self) -> Self {
        if self.handle == PER_THREAD { Self::legacy(self.gpu) } else { self }
    }

    pub fn handle(self) -> usize {
        self.handle
    }

    fn raw(self) -> CUstream {
        self.handle as CUstream
    }

    /// Whether work on this stream would join a graph capture, or break one.
    pub fn is_capturing(self, scope: &Scope) -> Result<bool> {
        let mut status = 0;
        // SAFETY: the stream is live, by the contract of `new`.
        match unsafe { call!(scope.driver, cuStreamIsCapturing(self.raw(), &mut status)) } {
            Err(failure) if failure.is(CUresult::CUDA_ERROR_STREAM_CAPTURE_IMPLICIT) => Ok(true),
            other => Ok(other.map(|()| status != 0)?),
        }
    }

    /// Enters the stream's GPU in order to enqueue work that must really run.
    pub fn enter(self) -> Result<Scope> {
        let scope = self.gpu.enter()?;
        if self.is_capturing(&scope)? {
            bail!(
                Unsupported,
                "this call cannot be captured in a CUDA graph, because a replay would not repeat \
                 it. Share or open the tensor before the capture begins."
            );
        }
        Ok(scope)
    }

    /// Whether work enqueued now would have nothing to wait for.
    pub fn is_idle(self, scope: &Scope) -> Result<bool> {
        let non_blocking = CUstream_flags::CU_STREAM_NON_BLOCKING as u32;
        let mut flags = non_blocking;
        // SAFETY: the stream is live, by the contract of `new`.
        unsafe {
            if self.handle != LEGACY {
                call!(scope.driver, cuStreamGetFlags(self.raw(), &mut flags))?;
            }
            // Work on a blocking stream also follows the legacy stream's, which no query shows.
            Ok(flags & non_blocking != 0 && ready(call!(scope.driver, cuStreamQuery(self.raw())))?)
        }
    }

    /// Waits for the stream's work so far. False at the deadline.
    pub fn finish(self, scope: &Scope, patience: Patience) -> Result<bool> {
        let event = Event::create(scope)?;
        event.record(scope, self)?;
        Ok(patience.until(|| Ok(event.has_passed()?.then_some(())))?.is_some())
    }

    /// Enqueues a store to a registered word, after a barrier for the stream's earlier writes.
    pub fn write_word(self, scope: &Scope, word: DeviceWord, value: u64) -> Result<()> {
        // SAFETY: the stream is live, and unregistering the word waits for the GPU's work.
        Ok(unsafe { call!(scope.driver, cuStreamWriteValue64_v2(self.raw(), word.0, value, 0)) }?)
    }

    /// Enqueues a wait until `word - value`, taken as signed, is not negative.
    pub fn wait_word(self, scope: &Scope, word: DeviceWord, value: u64) -> Result<()> {
        let flags = CUstreamWaitValue_flags::CU_STREAM_WAIT_VALUE_GEQ as u32;
        // SAFETY: as in `write_word`.
        unsafe { call!(scope.driver, cuStreamWaitValue64_v2(self.raw(), word.0, value, flags)) }?;
        Ok(())
    }

    /// # Safety
    /// Both ranges are GPU memory that stays allocated until the copy has run.
    pub unsafe fn copy(self, scope: &Scope, to: usize, from: usize, size: usize) -> Result<()> {
        let (to, from) = (to as u64, from as u64);
        // SAFETY: the caller's promise.
        Ok(unsafe { call!(scope.driver, cuMemcpyDtoDAsync_v2(to, from, size, self.raw())) }?)
    }
}

/// The GPU's address of a word in registered host memory.
#[derive(Clone, Copy)]
pub struct DeviceWord(pub(super) u64);

/// An event of this process alone, without timing.
pub struct Event {
    gpu: &'static Gpu,
    handle: usize,
}

impl Event {
    pub fn create(scope: &Scope) -> Result<Self, Failure> {
        let (mut handle, flags) = (null_mut(), CUevent_flags::CU_EVENT_DISABLE_TIMING as u32);
        // SAFETY: it writes one pointer.
        unsafe { call!(scope.driver, cuEventCreate(&mut handle, flags)) }?;
        Ok(Self { gpu: scope.gpu, handle: handle as usize })
    }

    pub fn record(&self, scope: &Scope, stream: Stream) -> Result<()> {
        // SAFETY: the event and the stream are live.
        Ok(unsafe { call!(scope.driver, cuEventRecord(self.handle as CUevent, stream.raw())) }?)
    }

    /// After a fault such as an illegal address, every query in a context reports it.
    pub fn context_has_faulted(gpu: &'static Gpu) -> bool {
        let Ok(scope) = gpu.enter() else { return true };
        match Self::create(&scope) {
            Ok(event) => event.has_passed().is_err(),
            Err(failure) => !failure.is(CUresult::CUDA_ERROR_OUT_OF_MEMORY),
        }
    }

    pub fn has_passed(&self) -> Result<bool> {
        let scope = self.gpu.enter()?;
        // SAFETY: the event is live.
        ready(unsafe { call!(scope.driver, cuEventQuery(self.handle as CUevent)) })
    }
}

impl Drop for Event {
    fn drop(&mut self) {
        if let Ok(scope) = self.gpu.enter() {
            // SAFETY: we own the event. The driver lets a pending one be destroyed.
            let _ = unsafe { call!(scope.driver, cuEventDestroy_v2(self.handle as CUevent)) };
        }
    }
}
