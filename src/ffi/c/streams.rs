//! The streams that C has passed, so that it can learn when one may be destroyed.

use std::collections::BTreeMap;
use std::ffi::{c_int, c_void};

use super::arguments::duration;
use crate::Stream;
use crate::os::{Deadline, Global};
use crate::status::guard;

const TORCH_STREAM: usize = usize::MAX;

static KNOWN: Global<BTreeMap<usize, Stream>> = Global::new();

/// # Safety
/// It is a stream until `cudashare_release_stream` has returned for it.
pub unsafe fn stream(handle: *mut c_void) -> Stream {
    // SAFETY: the caller's promise.
    let new = || unsafe { Stream::from_raw(handle, ()) };
    match handle as usize {
        0 => Stream::default(),
        TORCH_STREAM => Stream::torch(),
        key => KNOWN.lock().entry(key).or_insert_with(new).clone(),
    }
}

#[unsafe(no_mangle)]
extern "C" fn cudashare_release_stream(handle: *mut c_void, timeout: f64) -> c_int {
    guard(|| {
        duration("timeout", timeout)?;
        let release = || {
            let (mut known, key) = (KNOWN.lock(), handle as usize);
            let in_use = known.get(&key).is_some_and(Stream::is_in_use);
            Ok((!in_use).then(|| known.remove(&key)))
        };
        Deadline::seconds("timeout", Some(timeout))?.until(release)?.map(drop).ok_or_else(|| {
            error!(
                Timeout,
                "this stream is still in use. Free the values, frames and loans that used it, and \
                 let its work finish."
            )
        })
    })
}
