//! Waits on the CPU until an opened value is finished.

use std::collections::BTreeMap;
use std::sync::Arc;

use super::Storage;
use crate::Result;
use crate::cuda::Event;
use crate::lease::{PeerFence, have_finished};
use crate::os::Deadline;

/// Waits until the owner's work on an opened value has finished.
pub fn wait(storages: &[Storage], timeout: Option<f64>) -> Result<()> {
    let deadline = Deadline::seconds("timeout", timeout)?;
    // Many views share a lease. Each is kept, so that no other takes its address meanwhile.
    let mut seen = BTreeMap::new();
    for view in storages.iter().flat_map(Storage::views) {
        let lease = &view.lease;
        if storages.len() == 1 || seen.insert(Arc::as_ptr(lease), Arc::downgrade(lease)).is_none() {
            wait_finished(&lease.kept.fences, &lease.copies, deadline)?;
        }
    }
    Ok(())
}

/// Waits for its owners' work on a value, and for this process's own copies of it.
pub fn wait_finished(
    fences: &[PeerFence],
    copies: &[Arc<Event>],
    deadline: Deadline,
) -> Result<()> {
    let finished = || Ok(have_finished(fences, copies)?.then_some(()));
    deadline.until(finished)?.ok_or_else(|| {
        error!(
            Timeout,
            "the owner's GPU work on this value did not finish in time. The value is still valid: \
             wait again, or give a longer timeout."
        )
    })
}
