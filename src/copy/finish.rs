//! Waits for copies that are enqueued, and keeps their memory if that wait is cut short.

use std::time::{Duration, Instant};

use crate::Result;
use crate::cuda::Stream;
use crate::lease::{Kept, Lease, SharedKeepAlive};
use crate::os::Deadline;

/// A frame's copy ends within this time, and a sleep would overshoot it by a good part.
const SPIN: Duration = Duration::from_millis(1);

/// Goes ahead of a wait for a copy. That wait reports any failure.
pub fn spin_while(pending: impl Fn() -> bool) {
    let start = Instant::now();
    while pending() && start.elapsed() < SPIN {
        std::thread::yield_now();
    }
}

/// Enqueues copies, and waits for their streams. After Ctrl-C or a failure some may still be in
/// flight, so the `memory` then stays until the streams have passed.
pub fn finish_copies(
    memory: &SharedKeepAlive,
    streams: &[Stream],
    enqueue: impl FnOnce() -> Result<()>,
) -> Result<()> {
    let finish = |stream: &Stream| {
        let end = stream.mark(&stream.enter()?)?;
        spin_while(|| matches!(end.has_passed(), Ok(false)));
        end.wait(Deadline::FOREVER).map(drop)
    };
    let finished = enqueue().and_then(|()| streams.iter().try_for_each(finish));
    finished
        .inspect_err(|_| _ = Lease::drop_after(streams, Kept::default(), Box::new(memory.clone())))
}
