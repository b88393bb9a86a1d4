//! The shared bytes behind one storage of a tensor that we made.

use std::ops::{Deref, Range};
use std::sync::{Arc, Weak};

use super::index::RangeIndex;
use crate::cuda::Place;
use crate::lease::{Hold, Kept, Lease};
use crate::memory::{PoolBlock, Role, Segment};
use crate::os::{Global, Local, forkings};
use crate::wire::{Cause, Few, RouteKind};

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

/// Why a view is not of the memory that was shared, and the route by which its bytes came.
#[derive(Clone, Copy)]
pub struct Copied {
    pub cause: Cause,
    pub route: RouteKind,
}

pub struct View {
    pub place: Place,
    pub range: Range<usize>,
    pub lease: Arc<Lease>,
    /// `None` for a storage of no bytes, and for memory that only the lease keeps, which cannot be
    /// shared onward without a copy.
    pub backing: Option<(Arc<Segment>, Claim)>,
    pub copied: Option<Copied>,
    forkings: u32,
}

/// Views by their addresses, for tensors known by an address alone.
#[derive(Default)]
struct Index {
    of_blocks: RangeIndex<Weak<View>>,
    of_peers: RangeIndex<Weak<View>>,
    /// Of a framework's memory that was opened in its own process. The original has their address.
    of_originals: RangeIndex<Weak<View>>,
}

static INDEX: Global<Index> = Global::new();

impl View {
    pub fn create(located: Located, lease: Arc<Lease>) -> ViewHandle {
        Self::of_delivery(located, lease, None)
    }

    pub fn of_delivery(
        (place, range, backing): Located,
        lease: Arc<Lease>,
        copied: Option<Copied>,
    ) -> ViewHandle {
        let view = Arc::new(Self { place, range, lease, backing, copied, forkings: forkings() });
        view.in_index(|index, number| index.insert(&view.range, number, Arc::downgrade(&view)));
        Local::new(view)
    }

    /// The first `size` bytes of a block of ours.
    pub fn of_block(size: usize, block: Arc<PoolBlock>) -> ViewHandle {
        let lease = Lease::new(Kept { blocks: [Arc::clone(&block)].into(), ..Kept::default() });
        let (range, segment) = (block.addresses(0..size), Arc::clone(&block.segment));
        Self::create((segment.place, range, Some((segment, Claim::Block(block)))), Arc::new(lease))
    }

    /// Changes the part of the index that it belongs in, if any.
    fn in_index(&self, change: impl FnOnce(&mut RangeIndex<Weak<Self>>, usize)) {
        let Some((segment, claim)) = &self.backing else { return };
        let index = &mut *INDEX.lock();
        let part = match claim {
            _ if segment.role == Role::Foreign => &mut index.of_originals,
            Claim::Block(_) => &mut index.of_blocks,
            _ => &mut index.of_peers,
        };
        change(part, std::ptr::from_ref(self) as usize);
    }

    pub fn covering(range: &Range<usize>) -> Few<Arc<Self>> {
        let Index { of_blocks, of_peers, of_originals } = &*INDEX.lock();
        let all = [of_blocks, of_peers, of_originals].into_iter().flat_map(|of| of.covering(range));
        all.filter_map(Weak::upgrade).collect()
    }

    /// One view through which those bytes can be shared onward. That of a block needs no hold.
    pub fn to_share(range: &Range<usize>) -> Option<Arc<Self>> {
        let Index { of_blocks, of_peers, .. } = &*INDEX.lock();
        of_blocks.covering(range).chain(of_peers.covering(range)).find_map(Weak::upgrade)
    }

    pub fn route(&self) -> Option<RouteKind> {
        let mapped = || self.backing.as_ref().map(|(segment, _)| segment.route.kind());
        self.copied.map(|copied| copied.route).or_else(mapped)
    }

    pub fn is_readonly(&self) -> bool {
        self.backing.as_ref().is_some_and(|(segment, _)| segment.readonly)
    }
}

impl Drop for View {
    fn drop(&mut self) {
        self.in_index(|index, number| index.remove(&self.range, number));
        // A forked child may still have the tensor, and nothing tells when it is through.
        if let (Place::Host, Some((_, Claim::Block(block)))) = (self.place, &self.backing)
            && self.forkings != forkings()
        {
            block.retire();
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
