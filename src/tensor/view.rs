//! The shared bytes behind one storage of a tensor that we made.

use std::collections::BTreeMap;
use std::ops::{Deref, Range};
use std::sync::{Arc, Weak};

use crate::cuda::Place;
use crate::lease::{Hold, Kept, Lease};
use crate::memory::{PoolBlock, Segment};
use crate::os::{Global, Local};
use crate::wire::Few;

/// What an export keeps, in place of the tensor, so that the bytes are not reused. It leaves out
/// the lease, so passing a tensor to and fro builds no chain of leases.
#[derive(Clone)]
pub enum Claim {
    Block(Arc<PoolBlock>),
    /// On the first owner's entry.
    Hold(Arc<Hold>),
    /// The first owner is dead, or does not use cudashare.
    Orphan,
}

pub struct View {
    pub place: Place,
    pub range: Range<usize>,
    pub lease: Arc<Lease>,
    /// `None` for a storage of no bytes, and for memory that only the lease keeps, which cannot be
    /// shared onward without a copy.
    pub backing: Option<(Arc<Segment>, Claim)>,
}

struct Listed {
    end: usize,
    segment_end: usize,
    view: Weak<View>,
}

/// Views by their first address and their own, for tensors known by an address alone.
static INDEX: Global<BTreeMap<(usize, usize), Listed>> = Global::new();

impl View {
    pub fn create((place, range, backing): Located, lease: Arc<Lease>) -> ViewHandle {
        let view = Arc::new(Self { place, range, lease, backing });
        if let Some((segment, _)) = &view.backing {
            let (end, segment_end) = (view.range.end, segment.range.end);
            INDEX
                .lock()
                .insert(view.key(), Listed { end, segment_end, view: Arc::downgrade(&view) });
        }
        Local::new(view)
    }

    /// The first `size` bytes of a block of ours.
    pub fn of_block(size: usize, block: Arc<PoolBlock>) -> ViewHandle {
        let lease = Lease::new(Kept { blocks: [Arc::clone(&block)].into(), ..Kept::default() });
        let (range, segment) = (block.addresses(0..size), Arc::clone(&block.segment));
        Self::create((segment.place, range, Some((segment, Claim::Block(block)))), Arc::new(lease))
    }

    fn key(&self) -> (usize, usize) {
        (self.range.start, std::ptr::from_ref(self) as usize)
    }

    pub fn covering(range: &Range<usize>) -> Few<Arc<Self>> {
        let index = INDEX.lock();
        let below = index.range(..=(range.start, usize::MAX)).rev();
        let same_segment = below.take_while(|(_, listed)| range.start < listed.segment_end);
        let covering = same_segment.filter(|(_, listed)| range.end <= listed.end);
        covering.filter_map(|(_, listed)| listed.view.upgrade()).collect()
    }

    pub fn is_readonly(&self) -> bool {
        self.backing.as_ref().is_some_and(|(segment, _)| segment.readonly)
    }
}

impl Drop for View {
    fn drop(&mut self) {
        if self.backing.is_some() {
            INDEX.lock().remove(&self.key());
        }
    }
}

/// A framework's reference to a view. In a forked child it is inert, and dropping it does nothing.
pub type ViewHandle = Local<Arc<View>>;

impl Deref for ViewHandle {
    type Target = View;

    fn deref(&self) -> &View {
        self.peek()
    }
}

/// A storage's place and addresses, and what keeps them.
pub type Located = (Place, Range<usize>, Option<(Arc<Segment>, Claim)>);
