//! A lease: this process's use of shared memory, by its CPU and by its streams.

use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering};

use smallvec::SmallVec;

use super::{Awaited, Hold, reaper};
use crate::cuda::Stream;
use crate::manifest::Few;
use crate::memory::{Block, Segment};
use crate::os::{Mutex, PerProcess};

/// What keeps shared memory mapped and unchanged. Dropping it needs neither the GIL nor the GPU.
#[derive(Default)]
pub struct Kept {
    pub segments: Few<Arc<Segment>>,
    pub blocks: Vec<Arc<Block>>,
    pub holds: Few<Arc<Hold>>,
    pub fences: Few<Awaited>,
}

/// Counts a lease on an opened value in `stats()`. Relaxed throughout: it guards no data.
struct Counted;

fn count() -> &'static AtomicUsize {
    static COUNT: PerProcess<AtomicUsize> = PerProcess::new();
    COUNT.get_or(AtomicUsize::default)
}

impl Drop for Counted {
    fn drop(&mut self) {
        count().fetch_sub(1, Ordering::Relaxed);
    }
}

pub(super) type Streams = SmallVec<[Stream; 2]>;

/// Objects whose end would destroy one of the streams, each with its identity.
type StreamOwners = Vec<(usize, Box<dyn Send>)>;

/// What is left of a lease while its streams finish.
pub(super) struct Remains {
    _kept: Kept,
    _stream_owners: StreamOwners,
    _counted: Option<Counted>,
}

/// It ends once it is dropped and every stream that it was used on has passed.
pub struct Lease {
    pub kept: Kept,
    streams: Mutex<(Streams, StreamOwners)>,
    counted: Option<Counted>,
}

impl Lease {
    pub fn new(kept: Kept) -> Self {
        let counted = (!kept.holds.is_empty()).then(|| {
            count().fetch_add(1, Ordering::Relaxed);
            Counted
        });
        Self { kept, streams: Mutex::default(), counted }
    }

    /// The leases on opened values that have not ended.
    pub fn count() -> usize {
        count().load(Ordering::Relaxed)
    }

    pub fn use_on(&self, stream: Stream) {
        let (mut streams, stream) = (self.streams.lock(), stream.for_any_thread());
        if !streams.0.contains(&stream) {
            streams.0.push(stream);
        }
    }

    /// Keeps a stream's owner until the lease ends. Dropping it must not block.
    pub fn keep_stream_owner(&self, identity: usize, owner: Box<dyn Send>) {
        let owners = &mut self.streams.lock().1;
        if owners.iter().all(|(known, _)| *known != identity) {
            owners.push((identity, owner));
        }
    }
}

impl Drop for Lease {
    /// It makes no CUDA call: this may be any thread, in the garbage collector or a graph capture.
    fn drop(&mut self) {
        let (streams, _stream_owners) = std::mem::take(&mut *self.streams.lock());
        let remains = Remains {
            _kept: std::mem::take(&mut self.kept),
            _stream_owners,
            _counted: self.counted.take(),
        };
        if !streams.is_empty() {
            reaper::queue(streams, remains);
        }
    }
}
