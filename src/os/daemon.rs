//! Parks the threads that an exiting Python would end.
//!
//! Before 3.14, a thread that wants the GIL of a finalizing interpreter gets `pthread_exit`, which
//! unwinds its stack. That aborts the process at the first frame of Rust, or at the destructor in
//! which torch takes the GIL back after an operator. Any Python code that we run may want the GIL,
//! and so may the release of any object. So such a thread sleeps for good instead, as in 3.14.
//!
//! `pthread_exit` runs a cleanup handler when the unwinding has passed the handler's record, and
//! glibc takes a record outside the thread's stack as passed already. Ours is on the heap, so it
//! runs before any frame is left.
#![allow(unsafe_code)]

use std::ffi::{c_int, c_void};
use std::ptr::null_mut;
use std::sync::atomic::{AtomicBool, Ordering};

use super::exit;

/// `struct _pthread_cleanup_buffer`.
type Record = [usize; 4];

unsafe extern "C" {
    fn _pthread_cleanup_push(record: *mut Record, run: extern "C" fn(*mut c_void), _: *mut c_void);
    fn _pthread_cleanup_pop(record: *mut Record, runs: c_int);
}

static HAS_PYTHON: AtomicBool = AtomicBool::new(false);

struct Handler(*mut Record);

impl Handler {
    fn push() -> Self {
        let record = Box::into_raw(Box::default());
        // SAFETY: the record lives until it is popped.
        unsafe { _pthread_cleanup_push(record, park, null_mut()) };
        Self(record)
    }
}

impl Drop for Handler {
    fn drop(&mut self) {
        // SAFETY: `push` boxed it on this thread, which is ending and so has no later record.
        unsafe {
            _pthread_cleanup_pop(self.0, 0);
            drop(Box::from_raw(self.0));
        }
    }
}

extern "C" fn park(_: *mut c_void) {
    while exit::INTERPRETER.is_closed() {
        // SAFETY: it has no preconditions.
        unsafe { libc::pause() };
    }
}

/// Without this, [`protect`] does nothing.
pub fn expect_python() {
    // Relaxed: the import that calls this comes before any call from Python.
    HAS_PYTHON.store(true, Ordering::Relaxed);
}

/// Comes before this thread runs Python code or releases an object, and lasts for its life.
#[inline]
pub fn protect() {
    thread_local!(static HANDLER: Handler = Handler::push());
    if HAS_PYTHON.load(Ordering::Relaxed) {
        let _ = HANDLER.try_with(|_| ());
    }
}
