//! Gives idle segments back.

use std::sync::atomic::{AtomicUsize, Ordering};

use super::{Role, Segment, cache, foreign, pool};
use crate::os::{Global, shortage};
use crate::wire::{PeerId, Route};

/// Each is a mapping too, of which a process may have 65,530 by default.
const MAX_IDLE_DESCRIPTORS: usize = 4096;

/// It is held while segments are unmapped, so that no `trim` returns before another's are gone.
static TRIMMING: Global<()> = Global::new();

fn drop_idle(idle: u64, chosen: impl Fn(&Segment) -> bool) -> bool {
    let (expired, any_left) = cache::take_idle(idle, chosen);
    if !expired.is_empty() {
        drop(expired);
        pool::forget_trimmed();
        foreign::forget_trimmed();
    }
    any_left
}

/// Lets go of the segments that have been idle for `idle` nanoseconds. It may stall the process.
/// Returns whether any segment is left.
pub fn trim(idle: u64) -> bool {
    let _trimming = TRIMMING.lock();
    drop_idle(idle, |_| true)
}

/// Lets go of the idle mappings of one process's memory. It may stall the process.
pub fn trim_of(owner: PeerId) {
    let _trimming = TRIMMING.lock();
    drop_idle(0, |segment| segment.id.owner == owner);
}

/// Closes the idle mappings of legacy handles, and waits for those that another thread is closing.
pub(super) fn trim_legacy() {
    let _trimming = TRIMMING.lock();
    drop_idle(0, |it| it.role == Role::Imported && matches!(it.route, Route::Ipc { .. }));
}

/// Lets go of the idle segments that have descriptors. Unlike `ipc` mappings, these are closed with
/// no wait for the GPU, unless they are pinned.
pub fn trim_descriptors() {
    drop_idle(0, |segment| !segment.parts.is_empty());
}

/// Lets go of the idle segments with retired blocks, which a process that forks often would pile
/// up. Closing a pinned one may stall, so that waits for `trim`.
pub fn trim_worn() {
    let worn = std::mem::take(&mut *pool::WORN.lock());
    if !worn.is_empty() {
        drop_idle(0, |segment| worn.contains(&segment.id) && !segment.is_pinned());
    }
}

/// Keeps idle segments to about a quarter of the process's descriptors. A call that has added a
/// segment calls it with no lock held.
pub fn keep_bounded() {
    // Relaxed: both only say when to count.
    static COUNT_AFTER: AtomicUsize = AtomicUsize::new(0);
    if cache::ADDED.load(Ordering::Relaxed) > COUNT_AFTER.load(Ordering::Relaxed) {
        cache::ADDED.store(0, Ordering::Relaxed);
        let (segments, idle) = cache::census();
        let most = (shortage::descriptor_limit() / 4).min(MAX_IDLE_DESCRIPTORS);
        COUNT_AFTER.store((segments / 8).max(most / 8), Ordering::Relaxed);
        if idle > most {
            trim_descriptors();
        }
    }
}
