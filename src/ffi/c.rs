//! The functions of `cpp/include/cudashare.h`.
#![allow(unsafe_code)]

use std::ffi::{c_char, c_int};

use crate::libtorch::Shim;
use crate::status;

#[unsafe(no_mangle)]
extern "C" fn cudashare_abi_version() -> u32 {
    1
}

#[unsafe(no_mangle)]
extern "C" fn cudashare_last_error() -> *const c_char {
    status::last_error()
}

#[unsafe(no_mangle)]
extern "C" fn cudashare_load_ops() -> c_int {
    status::guard(|| Shim::load().map(drop))
}
