//! The mirror of `cpp/shim/tables.h`, which documents each field.
#![allow(unsafe_code)]

use std::ffi::{c_char, c_int, c_void};

pub const VERSION: u32 = 6;

/// A `c10::TensorImpl`, a `c10::Storage`, a Python object or a boxed `ViewHandle`.
pub type Opaque = *mut c_void;

#[repr(C)]
pub struct TorchLayout {
    pub scalar_type: i32,
    pub conjugate: bool,
    pub negative: bool,
    pub dimensions: usize,
    pub shape: *const i64,
    pub strides: *const i64,
    pub offset: i64,
}

#[repr(C)]
pub struct Dense {
    pub scalar_type: i32,
    pub dimensions: usize,
    pub shape: *const i64,
}

#[repr(C)]
pub struct Bytes {
    pub data: usize,
    pub size: usize,
    pub device: i32,
    pub view: Opaque,
}

#[derive(Clone, Copy)]
#[repr(C)]
pub struct Text {
    pub data: *const u8,
    pub size: usize,
}

#[repr(C)]
pub struct Entries {
    pub is_dict: bool,
    pub count: usize,
    pub keys: *const Text,
    pub tensors: *const Opaque,
}

#[repr(C)]
pub struct Sink {
    pub is_dict: bool,
    pub result: Opaque,
    pub put: unsafe extern "C" fn(&Sink, Text, Opaque) -> c_int,
}

/// Room for a token or a name, and its terminator.
pub type TextBuffer = *mut u8;
/// An optional argument.
pub type Maybe<'a, T> = Option<&'a T>;

#[repr(C)]
pub struct Core {
    pub version: u32,
    pub last_error: extern "C" fn() -> *const c_char,
    pub release: unsafe extern "C" fn(Opaque),
    pub share:
        unsafe extern "C" fn(&Entries, Maybe<i64>, Maybe<f64>, Maybe<bool>, TextBuffer) -> c_int,
    pub open: unsafe extern "C" fn(Text, Maybe<f64>, Maybe<bool>, Maybe<Text>, &Sink) -> c_int,
    pub publish: unsafe extern "C" fn(Text, &Entries, Maybe<bool>, *mut i64) -> c_int,
    pub unpublish: unsafe extern "C" fn(Text) -> c_int,
    pub empty: unsafe extern "C" fn(&Dense, Text, &Sink) -> c_int,
    pub from_pointer: unsafe extern "C" fn(usize, &Dense, bool, &Sink) -> c_int,
    pub open_ipc_handle: unsafe extern "C" fn(Text, i64, &Dense, i64, &Sink) -> c_int,
    pub open_writer: unsafe extern "C" fn(Text, i64) -> c_int,
    pub open_reader: unsafe extern "C" fn(Text, Text, bool) -> c_int,
    pub send: unsafe extern "C" fn(Text, &Entries, *mut i64) -> c_int,
    pub recv:
        unsafe extern "C" fn(Text, Maybe<f64>, Maybe<Dense>, &Sink, TextBuffer, *mut i64) -> c_int,
    pub close: unsafe extern "C" fn(Text) -> c_int,
    pub is_copy: unsafe extern "C" fn(Opaque, *mut bool) -> c_int,
    pub share_memory: unsafe extern "C" fn(Opaque) -> c_int,
}

#[repr(C)]
pub struct ShimCalls {
    pub last_error: unsafe extern "C" fn() -> *const c_char,
    pub scalar_type_name: unsafe extern "C" fn(i32) -> *const c_char,
    pub describe: unsafe extern "C" fn(Opaque, *mut TorchLayout, *mut Bytes, *mut Opaque) -> c_int,
    pub prepare_gpu: unsafe extern "C" fn(*mut i32) -> c_int,
    pub make_storage: unsafe extern "C" fn(*const Bytes, *mut Opaque) -> c_int,
    pub make_tensor: unsafe extern "C" fn(Opaque, *const TorchLayout, *mut Opaque) -> c_int,
    pub to_python: unsafe extern "C" fn(Opaque, Opaque, *mut Opaque) -> c_int,
    pub drop_storage: unsafe extern "C" fn(Opaque),
    pub empty_cache: unsafe extern "C" fn(usize, usize) -> c_int,
    pub warn: unsafe extern "C" fn(Text) -> c_int,
}

pub type ShimStart = unsafe extern "C" fn(&'static Core) -> Option<&'static ShimCalls>;

impl Text {
    /// It must not outlive the text.
    pub fn of(text: &str) -> Self {
        Self { data: text.as_ptr(), size: text.len() }
    }

    /// # Safety
    /// Its bytes outlive the result.
    pub unsafe fn bytes<'a>(self) -> &'a [u8] {
        // SAFETY: the caller's promise.
        unsafe { slice(self.data, self.size) }
    }
}

/// # Safety
/// `count` is 0, or `data` points to that many values.
pub unsafe fn slice<'a, T>(data: *const T, count: usize) -> &'a [T] {
    // SAFETY: the caller's promise.
    if count == 0 { &[] } else { unsafe { std::slice::from_raw_parts(data, count) } }
}
