//! What a lease keeps, and hands to the reaper at its end.

use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering};

use smallvec::SmallVec;

use super::dropper::Deferred;
use super::{Hold, PeerFence};
use crate::cuda::Stream;
use crate::memory::{PoolBlock, Segment};
use crate::os::PerProcess;
use crate::peer::report;
use crate::wire::Few;

/// What keeps shared memory mapped and unchanged. Dropping it needs neither the GIL nor the GPU.
#[derive(Default)]
pub struct Kept {
    pub segments: Few<Arc<Segment>>,
    pub blocks: Few<Arc<PoolBlock>>,
    pub holds: Few<Arc<Hold>>,
    pub fences: Few<PeerFence>,
    /// Only in a lease with a stream, so the reaper drops them, and they may call the driver.
    pub others: Vec<Box<dyn Send + Sync>>,
}

/// Counts a lease on an opened value. Relaxed throughout: it guards no data.
pub struct Counted(());

fn counter() -> &'static AtomicUsize {
    static COUNT: PerProcess<AtomicUsize> = PerProcess::new();
    COUNT.get_or(|| {
        report::PARTS.add(|report| report.leases = lease_count() as u64);
        AtomicUsize::new(0)
    })
}

/// The leases on opened values that have not ended.
pub fn lease_count() -> usize {
    counter().load(Ordering::Relaxed)
}

impl Counted {
    pub fn begin() -> Self {
        counter().fetch_add(1, Ordering::Relaxed);
        Self(())
    }
}

impl Drop for Counted {
    fn drop(&mut self) {
        counter().fetch_sub(1, Ordering::Relaxed);
    }
}

pub type StreamList = SmallVec<[Stream; 2]>;

/// Objects that own its memory or its streams, each with its identity.
pub type Owners = Vec<(usize, Deferred)>;

/// What is left of a lease while its streams finish: with its part in the count and in a tally.
pub type Remains = (Kept, Owners, Option<Counted>, Option<Arc<()>>);
