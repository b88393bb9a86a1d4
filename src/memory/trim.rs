//! Gives idle segments back.

use super::{cache, foreign, pool};

/// Lets go of the segments that have been idle for `idle` nanoseconds. It may stall the process.
/// Returns whether any segment is left.
pub fn trim(idle: u64) -> bool {
    let (expired, any_left) = cache::take_idle(idle);
    if !expired.is_empty() {
        drop(expired);
        pool::forget_trimmed();
        foreign::forget_trimmed();
    }
    any_left
}
