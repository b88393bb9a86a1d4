//! A context that is not a GPU's primary one: a green context, or one from `cuCtxCreate`.
//!
//! It is the caller's, who may destroy it at any time between our calls. So we keep nothing in it.
#![allow(unsafe_code)]

use std::marker::PhantomData;
use std::ptr::null_mut;

use cudarc::driver::sys::{CUcontext, CUstream};

use super::driver::{Driver, call};
use super::{Failure, Gpu, Scope};

#[derive(Clone, Copy, Debug, PartialEq)]
pub struct OtherContext {
    handle: usize,
    /// Unlike the handle, never used twice in a process.
    id: u64,
}

fn id_of(driver: &'static Driver, handle: usize) -> Result<u64, Failure> {
    let mut id = 0;
    // SAFETY: it writes one integer, and gives an error for a context that has been destroyed.
    unsafe { call!(driver, cuCtxGetId(handle as CUcontext, &mut id)) }.map(|()| id)
}

impl OtherContext {
    /// `None` for no context, and for the GPU's primary one.
    fn new(gpu: &Gpu, context: CUcontext) -> Option<Self> {
        let is_other = !context.is_null() && context != gpu.primary_context().ok()?;
        let handle = is_other.then_some(context as usize)?;
        Some(Self { handle, id: id_of(gpu.driver, handle).ok()? })
    }

    /// The calling thread's, if it is on that GPU.
    pub fn current(gpu: &Gpu) -> Option<Self> {
        let (mut context, mut device) = (null_mut(), 0);
        // SAFETY: each writes the one value that it is given.
        unsafe {
            call!(gpu.driver, cuCtxGetCurrent(&mut context)).ok()?;
            let other = Self::new(gpu, context)?;
            call!(gpu.driver, cuCtxGetDevice(&mut device)).ok()?;
            (device == gpu.device).then_some(other)
        }
    }

    /// The one that was the thread's before the scope, if it is on the scope's GPU.
    pub fn displaced_by(scope: &Scope) -> Option<Self> {
        let _pushed = Self::new(scope.gpu, scope.displaced?)?.push(scope.gpu).ok()?;
        Self::current(scope.gpu)
    }

    /// # Safety
    /// The stream is live.
    pub unsafe fn of_stream(gpu: &Gpu, stream: CUstream) -> Option<Self> {
        let mut context = null_mut();
        // SAFETY: the caller's promise, and it writes one pointer.
        unsafe { call!(gpu.driver, cuStreamGetCtx(stream, &mut context)) }.ok()?;
        Self::new(gpu, context)
    }

    pub fn is_alive(self, gpu: &Gpu) -> bool {
        id_of(gpu.driver, self.handle).is_ok_and(|id| id == self.id)
    }

    /// Makes it current until the result is dropped.
    pub fn push(self, gpu: &Gpu) -> Result<Pushed, Failure> {
        // The driver would push a destroyed context, and corrupt the heap on popping it.
        id_of(gpu.driver, self.handle)?;
        // SAFETY: the context is live, and the push is undone.
        unsafe { call!(gpu.driver, cuCtxPushCurrent_v2(self.handle as CUcontext)) }?;
        Ok(Pushed(gpu.driver, PhantomData))
    }
}

impl Gpu {
    /// Makes it the thread's GPU for another library, until the result is dropped. That library's
    /// own way back would start a context on the GPU that was current.
    pub fn make_current(&self) -> crate::Result<Option<Pushed>> {
        if Self::of_thread()? == Some(self) {
            return Ok(None);
        }
        // SAFETY: the context is retained, and the push is undone.
        unsafe { call!(self.driver, cuCtxPushCurrent_v2(self.primary_context()?)) }?;
        Ok(Some(Pushed(self.driver, PhantomData)))
    }
}

pub struct Pushed(&'static Driver, PhantomData<*const ()>);

impl Drop for Pushed {
    fn drop(&mut self) {
        // SAFETY: this undoes `push`, on the same thread.
        let _ = unsafe { call!(self.0, cuCtxPopCurrent_v2(&mut null_mut())) };
    }
}
