//! Turns Ctrl-C and SIGTERM into a flag, for a command that must tidy up. A container's first
//! process would otherwise ignore both.
#![allow(unsafe_code)]

use std::sync::atomic::{AtomicI32, Ordering};
use std::time::{Duration, Instant};

/// Relaxed throughout: it guards no data.
static SIGNAL: AtomicI32 = AtomicI32::new(0);

pub fn catch() {
    extern "C" fn note(signal: i32) {
        SIGNAL.store(signal, Ordering::Relaxed);
    }
    for signal in [libc::SIGINT, libc::SIGTERM] {
        // SAFETY: the handler only stores to an atomic.
        unsafe { libc::signal(signal, note as extern "C" fn(i32) as libc::sighandler_t) };
    }
}

/// The signal that has come, if one has.
pub fn requested() -> Option<i32> {
    Some(SIGNAL.load(Ordering::Relaxed)).filter(|&signal| signal != 0)
}

/// Sleeps until a signal has come, or for that long.
pub fn wait(time: Duration) -> Option<i32> {
    let start = Instant::now();
    while requested().is_none() && start.elapsed() < time {
        std::thread::sleep(Duration::from_millis(50));
    }
    requested()
}
