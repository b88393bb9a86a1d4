//! What a lease keeps, and hands to the reaper at its end.

use std::sync::Arc;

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
    /// The reaper drops those of a lease with a stream. Only those may call the driver.
    pub others: Vec<Box<dyn Send + Sync>>,
}

/// Each lease on an opened value has a clone.
pub fn lease_counter() -> &'static Arc<()> {
    static COUNTER: PerProcess<Arc<()>> = PerProcess::new();
    COUNTER.get_or(|| {
        report::PARTS.add(|report| report.leases = lease_count() as u64);
        Arc::default()
    })
}

/// The leases on opened values that have not ended.
pub fn lease_count() -> usize {
    Arc::strong_count(lease_counter()) - 1
}

pub type StreamList = SmallVec<[Stream; 2]>;

/// Objects that own a lease's memory or its streams, each with its identity.
pub type Owners = Vec<(usize, Deferred)>;

/// What is left of a lease while its streams finish: with its part in the count and in a tally.
pub type Remains = (Kept, Owners, Option<Arc<()>>, Option<Arc<()>>);
