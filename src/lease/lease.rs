//! A lease: this process's use of shared memory, by its CPU and by its streams.

use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering};

use smallvec::SmallVec;

use super::dropper::Deferred;
use super::{Hold, PeerFence, reaper};
use crate::Result;
use crate::cuda::{Event, Stream};
use crate::memory::{PoolBlock, Segment};
use crate::os::{Mutex, PerProcess};
use crate::owner::KeepAlive;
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

/// Counts some leases: those that have a view, and those that have not ended.
#[derive(Clone, Default)]
pub struct Tally {
    held: Arc<()>,
    used: Arc<()>,
}

impl Tally {
    pub fn held(&self) -> usize {
        Arc::strong_count(&self.held) - 1
    }

    pub fn used(&self) -> usize {
        Arc::strong_count(&self.used) - 1
    }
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

pub type StreamList = SmallVec<[Stream; 2]>;

/// Objects that own its memory or its streams, each with its identity.
type Owners = Vec<(usize, Deferred)>;

/// What is left of a lease while its streams finish.
pub struct Remains {
    _kept: Kept,
    _owners: Owners,
    _counted: Option<Counted>,
    _used: Option<Arc<()>>,
}

/// It ends once it is dropped and every stream that it was used on has passed.
pub struct Lease {
    pub kept: Kept,
    /// Where this process's own copies into the memory end.
    pub copies: Vec<Arc<Event>>,
    pub tally: Option<Tally>,
    streams: Mutex<(StreamList, Owners)>,
    counted: Option<Counted>,
}

impl Lease {
    pub fn new(kept: Kept) -> Self {
        let counted = (!kept.holds.is_empty()).then(|| {
            count().fetch_add(1, Ordering::Relaxed);
            Counted
        });
        Self { kept, copies: Vec::new(), tally: None, streams: Mutex::default(), counted }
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

    /// Orders one more stream after the owner's work, and lasts until that stream has passed.
    pub fn order(&self, stream: Stream) -> Result<()> {
        stream.refuse_capture()?;
        self.use_on(stream);
        self.precede(stream)
    }

    /// Only orders it. The caller keeps the memory, and knows that the stream is not capturing.
    pub fn precede(&self, stream: Stream) -> Result<()> {
        self.kept.fences.iter().try_for_each(|awaited| awaited.precede(stream))?;
        self.copies.iter().try_for_each(|copy| stream.wait_event(&stream.gpu.enter()?, copy))
    }

    /// For a lease whose only GPU work so far is its `copies`, and whose streams may be destroyed.
    pub fn forget_streams(&self) {
        self.streams.lock().0.clear();
    }

    pub fn streams(&self) -> StreamList {
        self.streams.lock().0.clone()
    }

    /// Keeps an object until the lease ends, unless one of that identity is kept already.
    pub fn keep_owner(&self, identity: usize, owner: impl FnOnce() -> KeepAlive) -> Result<()> {
        if self.streams.lock().1.iter().all(|(known, _)| *known != identity) {
            let owner = Deferred::new(owner())?;
            self.streams.lock().1.push((identity, owner));
        }
        Ok(())
    }
}

impl Drop for Lease {
    /// It makes no CUDA call: this may be any thread, in the garbage collector or a graph capture.
    fn drop(&mut self) {
        let (streams, _owners) = std::mem::take(&mut *self.streams.lock());
        let remains = Remains {
            _kept: std::mem::take(&mut self.kept),
            _owners,
            _counted: self.counted.take(),
            _used: self.tally.take().map(|tally| tally.used),
        };
        if !streams.is_empty() || !self.copies.is_empty() {
            reaper::queue(streams, self.copies.drain(..).collect(), remains);
        }
    }
}
