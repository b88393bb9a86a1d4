//! Shared streams, and their blocks.

use std::ffi::{c_char, c_int, c_void};
use std::ptr::null_mut;

use super::arguments::{Out, device, duration, free, give_new, required, text};
use super::streams::stream;
use crate::status::guard;
use crate::{Block, SharedStream};

#[unsafe(no_mangle)]
unsafe extern "C" fn cudashare_shared_stream_join(
    name: *const c_char,
    number: i32,
    result: Out<Box<SharedStream>>,
) -> c_int {
    // SAFETY: the header's contract.
    give_new(result, || SharedStream::join(unsafe { text("name", name) }?, device(number)?))
}

#[unsafe(no_mangle)]
unsafe extern "C" fn cudashare_shared_stream_enter(
    shared: Option<&SharedStream>,
    outer: *mut c_void,
    timeout: f64,
    result: Out<Box<Block>>,
) -> c_int {
    give_new(result, || {
        // SAFETY: the header's contract.
        required("shared", shared)?.enter(&unsafe { stream(outer) }, duration("timeout", timeout)?)
    })
}

#[unsafe(no_mangle)]
extern "C" fn cudashare_shared_stream_synchronize(
    shared: Option<&SharedStream>,
    timeout: f64,
) -> c_int {
    guard(|| required("shared", shared)?.synchronize(duration("timeout", timeout)?))
}

#[unsafe(no_mangle)]
extern "C" fn cudashare_shared_stream_free(shared: Option<Box<SharedStream>>) {
    free(shared);
}

#[unsafe(no_mangle)]
extern "C" fn cudashare_block_stream(block: Option<&Block>) -> *mut c_void {
    block.map_or(null_mut(), Block::raw_stream)
}

#[unsafe(no_mangle)]
extern "C" fn cudashare_block_leave(block: Option<Box<Block>>) -> c_int {
    guard(|| required("block", block)?.leave())
}
