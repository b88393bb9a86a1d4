//! Tells when the driver has failed for want of file descriptors, which none of its codes says.
#![allow(unsafe_code)]

use std::ffi::c_uint;
use std::fmt::Display;

use cudarc::driver::sys::CUresult::*;

use crate::Error;
use crate::os::shortage::descriptor_limit;

/// Starting the driver and a context takes about 40, and a failure gives some of them back.
const TO_START: usize = 64;

/// Whether fewer than so many can be opened. It opens none, so that other threads still can.
pub fn fewer_than(count: usize) -> bool {
    // SAFETY: this only reads a descriptor's flags, and fails where there is none.
    let is_free = |&number: &i32| unsafe { libc::fcntl(number, libc::F_GETFD) } == -1;
    let limit = descriptor_limit().try_into().unwrap_or(i32::MAX);
    (0..limit).rev().filter(is_free).take(count).count() < count
}

/// Whether that explains a call which has just failed.
#[cold]
pub fn explain(call: &str, code: c_uint) -> bool {
    let vague = [CUDA_ERROR_UNKNOWN, CUDA_ERROR_OUT_OF_MEMORY, CUDA_ERROR_MAP_FAILED];
    if code == CUDA_ERROR_OPERATING_SYSTEM as c_uint {
        fewer_than(TO_START)
    } else if call == "cuInit" && code == CUDA_ERROR_NO_DEVICE as c_uint {
        // It could not open the GPU's device files.
        fewer_than(16)
    } else {
        vague.iter().any(|&one| one as c_uint == code) && fewer_than(1)
    }
}

pub fn error(what_failed: impl Display) -> Error {
    error!(
        Resource,
        "{what_failed}: this process has run out of file descriptors, of which it may have {}. \
         Close some, or raise the limit with `ulimit -n`.",
        descriptor_limit()
    )
}

/// For a framework's failure to start CUDA, whose own message blames the driver or the GPU.
pub fn or_shortage(cause: Error) -> Error {
    if fewer_than(TO_START) { error(cause.message.lines().next().unwrap_or("")) } else { cause }
}
