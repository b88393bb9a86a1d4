//! The pointer inside a `c10::StorageImpl`. It is read here and not in the shim, because a torch
//! with no shim needs it too. Its layout is the same from torch 2.1 to 2.16.
#![allow(unsafe_code)]

use std::ffi::c_void;
use std::sync::atomic::{AtomicBool, AtomicU32, AtomicUsize, Ordering};

use super::{deleter, loaded_symbol};
use crate::tensor::ViewHandle;

pub type Deleter = unsafe extern "C-unwind" fn(usize);

/// `c10::DataPtr`. Torch orders its own accesses, so all of ours are relaxed.
#[repr(C)]
pub struct DataPtr {
    data: AtomicUsize,
    deleter: AtomicUsize,
    /// What the deleter is called with, unless it is null.
    context: AtomicUsize,
    device: AtomicUsize,
}

impl DataPtr {
    pub fn data(&self) -> usize {
        self.data.load(Ordering::Relaxed)
    }

    pub fn deleter(&self) -> usize {
        self.deleter.load(Ordering::Relaxed)
    }

    pub fn context(&self) -> usize {
        self.context.load(Ordering::Relaxed)
    }

    pub fn replace_deleter(&self, old: usize, new: usize) {
        let _ = self.deleter.compare_exchange(old, new, Ordering::Relaxed, Ordering::Relaxed);
    }

    /// A copy that torch may read, and that owns nothing.
    pub fn with_deleter(&self, deleter: usize) -> Self {
        let device = self.device.load(Ordering::Relaxed);
        let [data, deleter, context, device] =
            [self.data(), deleter, self.context(), device].map(AtomicUsize::new);
        Self { data, deleter, context, device }
    }

    /// Whether torch knows it, by its deleter, for a mapped file.
    pub fn is_mapped_file(&self) -> bool {
        let askers = [
            ("libtorch_cpu.so", "_ZN2at12MapAllocator11fromDataPtrERKN3c107DataPtrE"),
            ("libtorch_cpu.so", "_ZN2at22RefcountedMapAllocator11fromDataPtrERKN3c107DataPtrE"),
            ("libshm.so", "_ZN21THManagedMapAllocator11fromDataPtrERKN3c107DataPtrE"),
        ];
        askers.into_iter().filter_map(|(library, name)| loaded_symbol(library, name)).any(|ask| {
            type Ask = unsafe extern "C" fn(&DataPtr) -> usize;
            // SAFETY: the mangled names fix the signature, and each only compares the deleter.
            unsafe { std::mem::transmute::<*mut c_void, Ask>(ask)(self) != 0 }
        })
    }
}

/// The first fields of a `c10::StorageImpl`.
#[repr(C)]
pub struct StorageFields {
    pub pointer: DataPtr,
    size: AtomicUsize,
    _is_symbolic: AtomicBool,
    pub resizable: AtomicBool,
    received_cuda: AtomicBool,
}

/// The bytes that a storage had. Dropping it frees them, which may take the GIL.
pub struct OldBytes {
    deleter: usize,
    context: usize,
}

impl Drop for OldBytes {
    fn drop(&mut self) {
        if self.context != 0 {
            // SAFETY: the storage has given the two up, and would have made this call.
            unsafe { std::mem::transmute::<usize, Deleter>(self.deleter)(self.context) }
        }
    }
}

impl StorageFields {
    /// `None` unless they are found, and describe that memory.
    ///
    /// # Safety
    /// `storage` is a `c10::StorageImpl` that outlives the result.
    pub unsafe fn of<'a>(storage: usize, data: usize, size: usize) -> Option<&'a Self> {
        // SAFETY: the caller's promise.
        unsafe { Self::candidates(storage) }.into_iter().find(|fields| fields.describe(data, size))
    }

    /// Where they may lie: after a vtable pointer and two counts, which take one word or two.
    ///
    /// # Safety
    /// As for `of`.
    pub unsafe fn candidates<'a>(storage: usize) -> [&'a Self; 2] {
        // SAFETY: the caller's promise. More fields follow, so both places lie within the object.
        [16, 24].map(|offset| unsafe { &*((storage + offset) as *const Self) })
    }

    /// # Safety
    /// `storage` is a live `c10::StorageImpl`.
    pub unsafe fn references(storage: usize) -> usize {
        // SAFETY: the caller's promise. The strong count's low half follows the vtable pointer.
        unsafe { &*((storage + 8) as *const AtomicU32) }.load(Ordering::Relaxed) as usize
    }

    pub fn is_resizable(&self) -> bool {
        self.resizable.load(Ordering::Relaxed)
    }

    /// Whether torch's own sharing has opened it.
    pub fn is_received(&self) -> bool {
        self.received_cuda.load(Ordering::Relaxed)
    }

    /// Gives the storage that view, of its own size and place. Like all of ours, it is then fixed.
    pub fn adopt(&self, view: ViewHandle) -> OldBytes {
        let DataPtr { data, deleter, context, .. } = &self.pointer;
        self.resizable.store(false, Ordering::Relaxed);
        data.store(view.range.start, Ordering::Relaxed);
        let context = context.swap(Box::into_raw(Box::new(view)) as usize, Ordering::Relaxed);
        OldBytes { context, deleter: deleter.swap(deleter::address(), Ordering::Relaxed) }
    }

    pub fn describe(&self, data: usize, size: usize) -> bool {
        self.pointer.data() == data && self.size.load(Ordering::Relaxed) == size
    }
}
