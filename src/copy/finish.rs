//! Keeps memory allocated for a borrower who knows only its address, and for copies in flight.

use std::sync::Arc;
use std::time::{Duration, Instant};

use crate::Result;
use crate::cuda::Stream;
use crate::lease::{Kept, Lease, reaper};
use crate::os::{Deadline, Local, Mutex};

/// A frame's copy ends within this time, and a sleep would overshoot it by a good part.
const SPIN: Duration = Duration::from_millis(1);

/// Goes ahead of a wait for a copy. That wait reports any failure.
pub fn spin_while(pending: impl Fn() -> bool) {
    let start = Instant::now();
    while pending() && start.elapsed() < SPIN {
        std::thread::yield_now();
    }
}

/// Dropping the last clone may take the GIL. In a forked child it does nothing.
#[derive(Clone)]
pub struct SharedKeepAlive {
    _owner: Local<Arc<dyn Send + Sync>>,
}

impl SharedKeepAlive {
    pub fn new(owner: impl Send + 'static) -> Self {
        Self { _owner: Local::new(Arc::new(Mutex::new(owner))) }
    }

    /// Enqueues copies, and waits for their streams. After Ctrl-C or a failure some may still be
    /// in flight, so the memory then stays until the streams have passed.
    pub fn copy(&self, streams: &[Stream], work: impl FnOnce() -> Result<()>) -> Result<()> {
        let finish = |stream: &Stream| {
            let end = stream.mark(&stream.enter()?)?;
            spin_while(|| matches!(end.has_passed(), Ok(false)));
            end.wait(Deadline::FOREVER).map(drop)
        };
        let finished = work().and_then(|()| streams.iter().try_for_each(finish));
        if finished.is_err() {
            let (_tidy, lease) = (reaper::tidy_guard()?, Lease::new(Kept::default()));
            lease.keep_owner(0, || Box::new(self.clone()))?;
            streams.iter().for_each(|&stream| lease.use_on(stream));
        }
        finished
    }
}
