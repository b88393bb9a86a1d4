//! Another program's interprocess event. cudashare makes none, but torch's handles come with one.
#![allow(unsafe_code)]

use std::ptr::null_mut;

use cudarc::driver::sys::{CUevent, CUipcEventHandle, CUstream};

use super::driver::call;
use super::memory::IpcHandle;
use super::{Failure, Gpu, Scope, Stream};

pub struct IpcEvent {
    gpu: &'static Gpu,
    handle: usize,
}

impl IpcEvent {
    pub fn open(scope: &Scope, handle: &IpcHandle) -> Result<Self, Failure> {
        let (mut event, handle) =
            (null_mut(), CUipcEventHandle { reserved: handle.map(|byte| byte as _) });
        // SAFETY: it writes one pointer, and checks the handle itself.
        unsafe { call!(scope.driver, cuIpcOpenEventHandle(&mut event, handle)) }?;
        Ok(Self { gpu: scope.gpu, handle: event as usize })
    }

    pub fn has_passed(&self, scope: &Scope) -> bool {
        // SAFETY: the event is live.
        unsafe { call!(scope.driver, cuEventQuery(self.handle as CUevent)) }.is_ok()
    }

    /// Puts the stream's later work behind the event. Keep the event until the stream has passed.
    pub fn order(&self, scope: &Scope, stream: Stream) -> Result<(), Failure> {
        let (stream, event) = (stream.handle() as CUstream, self.handle as CUevent);
        // SAFETY: the event and the stream are live.
        unsafe { call!(scope.driver, cuStreamWaitEvent(stream, event, 0)) }
    }
}

impl Drop for IpcEvent {
    fn drop(&mut self) {
        if let Ok(scope) = self.gpu.enter() {
            // SAFETY: this undoes `open`, once.
            let _ = unsafe { call!(scope.driver, cuEventDestroy_v2(self.handle as CUevent)) };
        }
    }
}
