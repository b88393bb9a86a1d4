//! The kernel's futex. Its timeouts never end, so a lost wake-up shows as a deadlock.

use std::time::Duration;

use loom::sync::atomic::AtomicU32;
use loom::sync::atomic::Ordering::Relaxed;
use loom::sync::{Condvar, Mutex};

loom::lazy_static! {
    static ref QUEUE: (Mutex<()>, Condvar) = (Mutex::new(()), Condvar::new());
}

pub fn wait(word: &AtomicU32, seen: u32, _timeout: Duration) {
    let queue = QUEUE.0.lock().unwrap();
    if word.load(Relaxed) == seen {
        drop(QUEUE.1.wait(queue).unwrap());
    }
}

pub fn wake_all(_word: &AtomicU32) {
    let _queue = QUEUE.0.lock().unwrap();
    QUEUE.1.notify_all();
}
