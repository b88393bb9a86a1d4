//! Sleeping on a word that other processes have mapped too.

use std::sync::atomic::AtomicU32;
use std::time::Duration;

use rustix::thread::futex::{self, Flags, Timespec};

/// Sleeps unless the word has changed from `seen`, until a wake-up, a signal or the timeout.
pub fn wait(word: &AtomicU32, seen: u32, timeout: Duration) {
    let _ = futex::wait(word, Flags::empty(), seen, Timespec::try_from(timeout).ok().as_ref());
}

pub fn wake_all(word: &AtomicU32) {
    let _ = futex::wake(word, Flags::empty(), i32::MAX as u32);
}
