//! Copies rows with gaps between them, between a GPU and CPU memory. It needs no kernel.
#![allow(unsafe_code)]

use cudarc::driver::sys::{CUDA_MEMCPY2D, CUmemorytype};

use super::driver::call;
use super::{Scope, Stream};
use crate::Result;

/// The first row's address, and the bytes from one row to the next.
pub type Pitched = (usize, usize);

/// `CU_DEVICE_ATTRIBUTE_MAX_PITCH` of every GPU that CUDA 12 supports.
pub const MAX_PITCH: usize = i32::MAX as usize;

impl Stream {
    /// Enqueues a copy of `height` rows of `width` bytes. Neither pitch is less than `width`.
    ///
    /// # Safety
    /// Each end stays allocated until the copy has run. Unless CPU memory is registered, the call
    /// may wait for that.
    pub unsafe fn copy_rows(
        self,
        scope: &Scope,
        to: Pitched,
        from: Pitched,
        (width, height): (usize, usize),
    ) -> Result<()> {
        let copy = CUDA_MEMCPY2D {
            srcXInBytes: 0,
            srcY: 0,
            srcMemoryType: CUmemorytype::CU_MEMORYTYPE_UNIFIED,
            srcHost: std::ptr::null(),
            srcDevice: from.0 as u64,
            srcArray: std::ptr::null_mut(),
            srcPitch: from.1,
            dstXInBytes: 0,
            dstY: 0,
            dstMemoryType: CUmemorytype::CU_MEMORYTYPE_UNIFIED,
            dstHost: std::ptr::null_mut(),
            dstDevice: to.0 as u64,
            dstArray: std::ptr::null_mut(),
            dstPitch: to.1,
            WidthInBytes: width,
            Height: height,
        };
        // SAFETY: the caller's promise.
        let rows = |raw| unsafe { call!(scope.driver, cuMemcpy2DAsync_v2(&copy, raw)) };
        Ok(self.enqueue(scope, rows)?)
    }
}
