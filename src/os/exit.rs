//! Stops background work before the interpreter and the driver are torn down.
#![allow(unsafe_code)]

use std::sync::atomic::{AtomicU32, Ordering};
use std::time::{Duration, Instant};

use super::PerProcess;

/// The number of chores in progress, and `EXITING`. One word, so one order for all accesses.
static GATE: PerProcess<AtomicU32> = PerProcess::new();
const EXITING: u32 = 1 << 31;
/// A chore can be stuck behind a kernel that never ends; that must not hang the exit.
const LONGEST_WAIT: Duration = Duration::from_secs(2);

/// Runs `work`, holding the exit back meanwhile, unless the exit has begun.
pub fn unless_exiting<T>(work: impl FnOnce() -> T) -> Option<T> {
    let gate = GATE.get_or(AtomicU32::default);
    let result = (gate.fetch_add(1, Ordering::Acquire) & EXITING == 0).then(work);
    // Release pairs with the load in `begin`.
    gate.fetch_sub(1, Ordering::Release);
    result
}

/// Waits for the chores in progress, and lets no other start.
pub extern "C" fn begin() {
    let gate = GATE.get_or(AtomicU32::default);
    if gate.fetch_or(EXITING, Ordering::AcqRel) & EXITING != 0 {
        return;
    }
    let start = Instant::now();
    while gate.load(Ordering::Acquire) != EXITING && start.elapsed() < LONGEST_WAIT {
        std::thread::sleep(Duration::from_micros(200));
    }
}

/// Runs `handler` at exit, before the handlers of libraries that were initialised earlier.
pub fn register(handler: extern "C" fn()) {
    // SAFETY: the handler lives for ever, since the library is linked with `nodelete`.
    unsafe { libc::atexit(handler) };
}
