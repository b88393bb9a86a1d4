//! Errors as C callers get them: a status, and a message for each thread.

use std::cell::RefCell;
use std::ffi::{CString, c_char, c_int};
use std::panic::{AssertUnwindSafe, catch_unwind};

use crate::Result;

thread_local! {
    static MESSAGE: RefCell<CString> = RefCell::default();
}

/// Runs a call from C, and returns 0 on success.
pub fn guard(work: impl FnOnce() -> Result<()>) -> c_int {
    let message = match catch_unwind(AssertUnwindSafe(work)) {
        Ok(Ok(())) => return 0,
        Ok(Err(error)) => format!("{}: {error}", error.kind.class()),
        Err(_) => "Error: cudashare has a bug; standard error has the details".into(),
    };
    MESSAGE.set(CString::new(message.replace('\0', "\\0")).unwrap_or_default());
    1
}

pub extern "C" fn last_error() -> *const c_char {
    MESSAGE.with_borrow(|message| message.as_ptr())
}
