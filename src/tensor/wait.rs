//! Waits on the CPU until an opened value is finished.

use std::sync::Arc;

use super::Storage;
use crate::Result;
use crate::cuda::Event;
use crate::lease::PeerFence;
use crate::os::Deadline;

/// Waits until the owner's work on an opened value has finished.
pub fn wait(storages: &[Storage], timeout: Option<f64>) -> Result<()> {
    let deadline = Deadline::seconds("timeout", timeout)?;
    let mut views = storages.iter().flat_map(Storage::views);
    views.try_for_each(|view| wait_finished(&view.lease.kept.fences, &view.lease.copies, deadline))
}

/// Waits for its owners' work on a value, and for this process's own copies of it.
pub fn wait_finished(
    fences: &[PeerFence],
    copies: &[Arc<Event>],
    deadline: Deadline,
) -> Result<()> {
    let finished = || {
        let fences = fences.iter().map(PeerFence::is_finished);
        let mut all = fences.chain(copies.iter().map(|copy| copy.has_passed()));
        Ok(all.try_fold(true, |all, one| one.map(|one| all && one))?.then_some(()))
    };
    deadline.until(finished)?.ok_or_else(|| {
        error!(
            Timeout,
            "the owner's GPU work on this value did not finish in time. The value is still valid: \
             wait again, or give a longer timeout."
        )
    })
}
