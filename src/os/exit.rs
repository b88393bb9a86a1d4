//! Finishes what peers wait for, and stops background work, before the interpreter and the driver
//! are torn down.
#![allow(unsafe_code)]

use std::cell::Cell;
use std::sync::atomic::{AtomicU32, Ordering};
use std::time::{Duration, Instant};

use super::{Deadline, Hooks, PerProcess};

const CLOSED: u32 = 1 << 31;
/// A chore can be stuck behind a kernel that never ends; that must not hang the exit.
const MAX_WAIT: Duration = Duration::from_secs(2);

/// For chores that may take the GIL. Python's `atexit` closes it.
pub static INTERPRETER: Gate = Gate(PerProcess::new());
/// For those that only call the driver. They go on while Python exits, which may mean joining a
/// child that waits for one of our leases to end.
pub static PROCESS: Gate = Gate(PerProcess::new());

/// For each call of the driver, on any thread: its own exit handlers must not run beside one.
static DRIVER: Gate = Gate(PerProcess::new());

thread_local!(static IS_EXITING: Cell<bool> = const { Cell::new(false) });

/// Holds the exit back while it lives.
pub struct Inside(&'static AtomicU32);

impl Drop for Inside {
    #[inline]
    fn drop(&mut self) {
        // Release pairs with the load in `close`.
        self.0.fetch_sub(1, Ordering::Release);
    }
}

/// The number of chores in progress, and `CLOSED`. One word, so one order for all accesses.
pub struct Gate(PerProcess<AtomicU32>);

impl Gate {
    /// Runs `work`, holding the exit back meanwhile, unless the gate is closed.
    pub fn pass<T>(&self, work: impl FnOnce() -> T) -> Option<T> {
        self.enter(|| false).map(|_inside| work())
    }

    #[inline]
    fn enter(&self, is_exempt: impl FnOnce() -> bool) -> Option<Inside> {
        let inside = Inside(self.0.get_or(AtomicU32::default));
        // Acquire keeps the work after the count, which `close` reads.
        (inside.0.fetch_add(1, Ordering::Acquire) & CLOSED == 0 || is_exempt()).then_some(inside)
    }

    pub fn is_closed(&self) -> bool {
        // Relaxed: nothing else is read on the strength of it.
        self.0.get().is_some_and(|word| word.load(Ordering::Relaxed) & CLOSED != 0)
    }

    /// Waits for the chores in progress, and lets no other start.
    pub fn close(&self) {
        let word = self.0.get_or(AtomicU32::default);
        // AcqRel pairs with `enter`, and with the drop of an `Inside`.
        if word.fetch_or(CLOSED, Ordering::AcqRel) & CLOSED != 0 {
            return;
        }
        let start = Instant::now();
        while word.load(Ordering::Acquire) != CLOSED && start.elapsed() < MAX_WAIT {
            std::thread::sleep(Duration::from_micros(200));
        }
    }
}

static FLUSHES: Hooks<fn()> = Hooks::none();

/// How long a process that ends, or an object that is dropped, waits for its GPU work.
pub fn last_chance() -> Deadline {
    Deadline::after(Duration::from_secs(10))
}

/// Has [`flush`] run this, which must bear being run again.
pub fn flush_at_exit(work: fn()) {
    FLUSHES.add(work);
    register(close_gates);
}

pub fn flush() {
    FLUSHES.all().for_each(|work| work());
}

pub extern "C" fn close_gates() {
    flush();
    INTERPRETER.close();
    PROCESS.close();
}

/// `None` once another thread is ending the process.
#[inline]
pub fn enter_driver() -> Option<Inside> {
    DRIVER.enter(|| IS_EXITING.get())
}

/// Leaves the driver to this thread, whose later exit handlers may still need it.
pub extern "C" fn close_driver() {
    close_gates();
    IS_EXITING.set(true);
    DRIVER.close();
}

/// Runs `handler` at exit, before the handlers of libraries that were initialised earlier.
pub fn register(handler: extern "C" fn()) {
    // SAFETY: the handler lives for ever, since the library is linked with `nodelete`.
    unsafe { libc::atexit(handler) };
}
