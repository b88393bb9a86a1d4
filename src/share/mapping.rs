//! Maps the segments that a manifest names, and checks what it says of them.

use std::collections::VecDeque;
use std::ops::Range;
use std::sync::Arc;
use std::time::Duration;

use super::describe;
use crate::cuda::Place;
use crate::lease::OwnerConnection;
use crate::memory::{Part, Segment, cache, import};
use crate::os::{Deadline, Global, debug, log};
use crate::wire::{PeerId, Route, SegmentId, SegmentRef};
use crate::{Error, Kind, Result};

/// A dying process loses its GPU memory before its sockets.
const TIME_TO_DIE: Duration = Duration::from_millis(250);

/// Gets the descriptors of a segment that is not mapped yet.
pub type Fetch<'a> = &'a dyn Fn(SegmentId) -> Result<Vec<Part>>;

/// `places` are where it lies, and what will work on it.
pub fn map(wanted: &SegmentRef, places: (Place, Place), fetch: Fetch) -> Result<Arc<Segment>> {
    if log::is_on() && cache::get(wanted.id, wanted.readonly).is_none() {
        debug!("maps a segment of process {} by {}", wanted.id.owner, describe(&wanted.route));
    }
    import(wanted, places, || fetch(wanted.id)).map_err(|error| match (error.kind, &wanted.route) {
        (Kind::NotFound, Route::Ipc { .. }) => blame(wanted.id.owner, error),
        _ => error,
    })
}

pub fn has_exited(owner: PeerId) -> bool {
    OwnerConnection::to(owner, Deadline::NOW).is_err_and(|error| error.kind == Kind::NotFound)
}

/// A handle whose owner has `exited` is refused just as WSL2 refuses a live one's.
#[cold]
fn blame(owner: PeerId, exited: Error) -> Error {
    /// The latest owners that outlived the wait, and so are not waited for again.
    static SURVIVORS: Global<VecDeque<PeerId>> = Global::new();
    let is_known = SURVIVORS.lock().contains(&owner);
    let wait = if is_known { Duration::ZERO } else { TIME_TO_DIE };
    match Deadline::after(wait).until(|| Ok(has_exited(owner).then_some(()))) {
        Ok(Some(())) => exited,
        Ok(None) => {
            if !is_known {
                let mut survivors = SURVIVORS.lock();
                survivors.truncate(255);
                survivors.push_front(owner);
            }
            error!(
                NotShareable,
                "the driver refuses the legacy IPC handle of this tensor (CUDA_ERROR_INVALID_HANDLE) \
                 though its owner is running, as on WSL2. See `cudashare doctor`."
            )
        }
        Err(interrupted) => interrupted,
    }
}

/// Checks what the owner claims against the segment as it really is.
pub fn slice(segment: &Segment, place: Place, offset: u64, size: u64) -> Result<Range<usize>> {
    segment.slice(offset, size).filter(|_| segment.place == place).ok_or_else(|| {
        error!(
            Protocol,
            "the owner describes {size} bytes at offset {offset} of a segment that has {}, or \
             that is on another device. That process is faulty.",
            segment.range.len()
        )
    })
}
