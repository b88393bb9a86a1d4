//! When the reaper next runs. What it reaps can wake it from here.

use std::sync::atomic::{AtomicU32, Ordering};
use std::time::Duration;

use crate::os::{PerProcess, Ticker};

pub const TIDY_INTERVAL: Duration = Duration::from_millis(100);
pub static REAPER: PerProcess<Ticker> = PerProcess::new();
/// Tidyings since the last call or unfinished fence. Relaxed: it only sets a pace.
pub static QUIET: AtomicU32 = AtomicU32::new(0);

pub fn reap_within(delay: Duration) {
    REAPER.get().inspect(|ticker| ticker.ring(delay));
}

pub fn tidy_soon() {
    QUIET.store(0, Ordering::Relaxed);
    reap_within(TIDY_INTERVAL);
}
