//! The deleter of the storages whose bytes are a view of ours. Its context is a boxed `ViewHandle`.
#![allow(unsafe_code)]

use std::ffi::c_void;

use super::stream;
use crate::tensor::ViewHandle;

/// It is known by its address, so there must be one copy of it.
///
/// # Safety
/// The context is a boxed `ViewHandle`, which the caller gives up.
#[inline(never)]
pub unsafe extern "C" fn release(context: *mut c_void) {
    // SAFETY: the caller's promise.
    let handle = unsafe { Box::from_raw(context.cast::<ViewHandle>()) };
    stream::note_current(&handle);
}

pub fn address() -> usize {
    release as *const () as usize
}

/// The handle in a storage's context, if the deleter is this one.
///
/// # Safety
/// The two are of one storage, which keeps them for as long as the result lives.
pub unsafe fn handle<'a>(deleter: usize, context: usize) -> Option<&'a ViewHandle> {
    // SAFETY: the caller's promise, and that of whoever gave the storage this deleter.
    if deleter == address() { unsafe { (context as *const ViewHandle).as_ref() } } else { None }
}
