//! Errors as C callers get them: a status, and a message for each thread.
#![allow(unsafe_code)]

use std::cell::RefCell;
use std::ffi::{CString, c_char, c_int};
use std::panic::{AssertUnwindSafe, catch_unwind};

use crate::Result;
use crate::os::daemon;

const BUG: c_int = 15;

thread_local! {
    static MESSAGE: RefCell<CString> = RefCell::default();
}

/// Runs a call from C, and returns 0 on success.
pub fn guard(work: impl FnOnce() -> Result<()>) -> c_int {
    // Torch takes the GIL back after an operator.
    daemon::protect();
    let (status, message) = match catch_unwind(AssertUnwindSafe(work)) {
        Ok(Ok(())) => return 0,
        Ok(Err(error)) => (error.kind.names().1, format!("{}: {error}", error.kind.class())),
        Err(_) => (BUG, "Error: cudashare has a bug; standard error has the details".into()),
    };
    let message = CString::new(message.replace('\0', "\\0")).unwrap_or_default();
    // A destructor that runs while its thread ends finds the message gone.
    let _ = MESSAGE.try_with(|cell| cell.replace(message));
    status
}

pub extern "C" fn last_error() -> *const c_char {
    let gone = c"Error: a call failed while its thread was ending";
    MESSAGE.try_with(|message| message.borrow().as_ptr()).unwrap_or(gone.as_ptr())
}

/// # Safety
/// The buffer has room for the text and its terminator.
pub unsafe fn write_text(text: &str, buffer: *mut u8) {
    // SAFETY: the caller's promise.
    unsafe {
        buffer.copy_from_nonoverlapping(text.as_ptr(), text.len());
        buffer.add(text.len()).write(0);
    }
}
