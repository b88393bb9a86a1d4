//! Timeouts.

use std::time::Duration;

/// A timeout as the core takes it.
pub fn seconds(timeout: impl Into<Option<Duration>>) -> Option<f64> {
    timeout.into().map(|timeout| timeout.as_secs_f64())
}
