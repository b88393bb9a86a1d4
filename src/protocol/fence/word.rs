//! The life of one fence word. `tests/loom` checks this file as it stands.
//!
//! A word's values only rise, and it has at most one write in flight. So after one `fail`, every
//! wait passes for good: a write that still lands clears the bit, but stores the awaited value.

use super::atomic::{AtomicU64, Ordering};

/// The highest bit that releases a wait, since the GPU compares a signed difference.
const FAILED: u64 = 1 << 62;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Progress {
    Pending,
    Finished,
    /// The writer died or faulted first.
    Failed,
}

pub fn progress(word: &AtomicU64, value: u64) -> Progress {
    // Acquire pairs with the barrier that the driver puts before the stream's write.
    match word.load(Ordering::Acquire) {
        seen if seen % FAILED >= value => Progress::Finished,
        seen if seen >= FAILED => Progress::Failed,
        _ => Progress::Pending,
    }
}

/// The write, where a host function makes it for a stream that cannot.
pub fn land(word: &AtomicU64, value: u64) {
    // Release pairs with `progress`.
    word.store(value, Ordering::Release);
}

/// Releases every wait on the word, and keeps the record of what had finished.
pub fn fail(word: &AtomicU64) {
    // Relaxed: it publishes no data, and an update continues the release sequence of a write.
    word.fetch_or(FAILED, Ordering::Relaxed);
}

/// Readies a word whose last write, `landed`, has landed. Returns the value to write next.
pub fn rent(word: &AtomicU64, landed: u64) -> u64 {
    // This undoes a faulty peer's scribble. Release passes on what `progress` acquired.
    word.store(landed, Ordering::Release);
    landed + 1
}
