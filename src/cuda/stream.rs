//! Streams, which the caller owns, and events, which we own.
#![allow(unsafe_code)]

use std::ptr::null_mut;

use cudarc::driver::sys::{
    CUevent, CUevent_flags, CUipcEventHandle, CUresult, CUstream, CUstream_flags,
    CUstreamWaitValue_flags,
};

use super::driver::call;
use super::{Failure, Gpu, Place, Scope};
use crate::os::Deadline;
use crate::{Error, Result};

const LEGACY: usize = 1;
const PER_THREAD: usize = 2;

/// An address, and where it lies.
pub type Address = (Place, usize);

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

fn cannot_capture() -> Error {
    error!(
        Unsupported,
        "this call cannot be captured in a CUDA graph, because a replay would not repeat it. Make \
         it before the capture begins, or after it ends."
    )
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

    /// A new stream, which takes turns with the legacy stream and is never destroyed.
    pub fn create_for_good(scope: &Scope) -> Result<Self> {
        let mut handle = null_mut();
        // SAFETY: it writes one pointer.
        unsafe { call!(scope.driver, cuStreamCreate(&mut handle, 0)) }?;
        Ok(Self { gpu: scope.gpu, handle: handle as usize })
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
    pub fn is_capturing(self, _: &Scope) -> Result<bool> {
        self.captures()
    }

    /// Its GPU's context is current. Any capture mode allows the call.
    fn captures(self) -> Result<bool> {
        let mut status = 0;
        // SAFETY: the stream is live, by the contract of `new`.
        match unsafe { call!(self.gpu.driver, cuStreamIsCapturing(self.raw(), &mut status)) } {
            Err(failure) if failure.is(CUresult::CUDA_ERROR_STREAM_CAPTURE_IMPLICIT) => Ok(true),
            other => Ok(other.map(|()| status != 0)?),
        }
    }

    /// Enters the stream's GPU in order to enqueue work that must really run.
    pub fn enter(self) -> Result<Scope> {
        let scope = self.gpu.enter()?;
        if self.captures()? { Err(cannot_capture()) } else { Ok(scope) }
    }

    /// The check of `enter`, with half of its driver calls.
    pub fn refuse_capture(self) -> Result<()> {
        if !self.gpu.is_current()? {
            return self.enter().map(drop);
        }
        if self.captures()? { Err(cannot_capture()) } else { Ok(()) }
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
    pub fn finish(self, scope: &Scope, deadline: Deadline) -> Result<bool> {
        self.mark(scope)?.wait(deadline)
    }

    /// An event that passes when the stream's work so far has finished.
    pub fn mark(self, scope: &Scope) -> Result<Event> {
        let event = Event::create(scope)?;
        // SAFETY: the event and the stream are live.
        unsafe { call!(scope.driver, cuEventRecord(event.handle as CUevent, self.raw())) }?;
        Ok(event)
    }

    pub fn wait_event(self, scope: &Scope, event: &Event) -> Result<()> {
        let event = event.handle as CUevent;
        // SAFETY: the event and the stream are live.
        Ok(unsafe { call!(scope.driver, cuStreamWaitEvent(self.raw(), event, 0)) }?)
    }

    /// Puts this stream's later work behind another's work so far.
    pub fn follow(self, other: Self) -> Result<()> {
        if other == self {
            return Ok(());
        }
        let event = other.mark(&other.enter()?)?;
        self.wait_event(&self.enter()?, &event)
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

    /// Enqueues a copy with at least one end on a GPU.
    ///
    /// # Safety
    /// Both ranges stay allocated until the copy has run. Unless CPU memory is registered, the call
    /// waits for that.
    pub unsafe fn transfer(
        self,
        scope: &Scope,
        (to_place, to): Address,
        (from_place, from): Address,
        size: usize,
    ) -> Result<()> {
        let (driver, raw) = (scope.driver, self.raw());
        // SAFETY: the caller's promise.
        Ok(unsafe {
            match (to_place, from_place) {
                (_, Place::Host) => {
                    call!(driver, cuMemcpyHtoDAsync_v2(to as _, from as _, size, raw))
                }
                (Place::Host, _) => {
                    call!(driver, cuMemcpyDtoHAsync_v2(to as _, from as _, size, raw))
                }
                // Mapped memory has no context from which a plain copy could tell its GPU.
                (Place::Gpu(a), Place::Gpu(b)) if a != b => {
                    let (a, b) = (a.primary_context()?, b.primary_context()?);
                    call!(driver, cuMemcpyPeerAsync(to as _, a, from as _, b, size, raw))
                }
                _ => call!(driver, cuMemcpyDtoDAsync_v2(to as _, from as _, size, raw)),
            }
        }?)
    }
}

/// The GPU's address of a word in registered host memory.
#[derive(Clone, Copy)]
pub struct DeviceWord(pub(super) u64);

/// An event without timing.
pub struct Event {
    gpu: &'static Gpu,
    handle: usize,
}

impl Event {
    fn create(scope: &Scope) -> Result<Self, Failure> {
        let (mut handle, flags) = (null_mut(), CUevent_flags::CU_EVENT_DISABLE_TIMING as u32);
        // SAFETY: it writes one pointer.
        unsafe { call!(scope.driver, cuEventCreate(&mut handle, flags)) }?;
        Ok(Self { gpu: scope.gpu, handle: handle as usize })
    }

    /// Another program's interprocess event. cudashare makes none, but torch's handles come with one.
    pub fn open(scope: &Scope, handle: &[u8; 64]) -> Result<Self, Failure> {
        let (mut event, reserved) = (null_mut(), handle.map(|byte| byte as _));
        // SAFETY: it writes one pointer, and checks the handle itself.
        unsafe {
            call!(scope.driver, cuIpcOpenEventHandle(&mut event, CUipcEventHandle { reserved }))
        }?;
        Ok(Self { gpu: scope.gpu, handle: event as usize })
    }

    /// False at the deadline.
    pub fn wait(&self, deadline: Deadline) -> Result<bool> {
        Ok(deadline.until(|| Ok(self.has_passed()?.then_some(())))?.is_some())
    }

    /// After a fault such as an illegal address, every query in a context reports it.
    pub fn context_has_faulted(gpu: &'static Gpu) -> bool {
        let Ok(scope) = gpu.enter() else { return true };
        match Self::create(&scope) {
            Ok(event) => event.has_passed().is_err(),
            Err(failure) => {
                !(failure.is(CUresult::CUDA_ERROR_OUT_OF_MEMORY) || failure.lacks_descriptors())
            }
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
