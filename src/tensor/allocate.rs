//! Memory of ours, which can be shared across any boundary.

use std::sync::Arc;

use super::reclaim::{free_idle, make_room_on_gpu};
use super::{Opened, Receiver, View, ViewHandle};
use crate::cuda::{Place, Stream};
use crate::lease::reaper;
use crate::memory::{PoolBlock, SEGMENT_STEP, trim_worn};
use crate::os::shortage;
use crate::owner::Owner;
use crate::wire::{Layout, Tree};
use crate::{Kind, Result};

/// Empties every cache before it fails.
pub fn allocate(place: Place, size: usize) -> Result<Arc<PoolBlock>> {
    with_room(|| allocate_among(place, size, 1))
}

/// Like `allocate`, for a block that is alone in its segment.
pub fn allocate_whole(place: Place, size: usize) -> Result<Arc<PoolBlock>> {
    let size = size.max(1).checked_next_multiple_of(SEGMENT_STEP).unwrap_or(size);
    with_room(|| find(|| PoolBlock::reuse_whole(place, size), (place, size, 1)))
}

/// Takes back what readers and streams have finished with before it makes a segment, with room for
/// `count` such blocks.
pub fn allocate_among(place: Place, size: usize, count: usize) -> Result<Arc<PoolBlock>> {
    find(|| PoolBlock::reuse(place, size), (place, size, count))
}

fn with_room(find: impl Fn() -> Result<Arc<PoolBlock>>) -> Result<Arc<PoolBlock>> {
    find().or_else(|error| {
        match error.kind {
            Kind::Cuda => make_room_on_gpu()?,
            Kind::Resource => free_idle(),
            _ => return Err(error),
        }
        shortage::retrying(&find)
    })
}

fn find(
    reuse: impl Fn() -> Option<PoolBlock>,
    (place, size, count): (Place, usize, usize),
) -> Result<Arc<PoolBlock>> {
    let reclaimed = || {
        reaper::reap_now(&[]);
        Owner::existing().inspect(|owner| owner.sweep_for_memory());
        reuse()
    };
    let create = || {
        trim_worn();
        PoolBlock::create(place, size, count)
    };
    reuse().or_else(reclaimed).map_or_else(create, Ok).map(Arc::new)
}

/// Memory that a step of a call needs. Its caller finds it: in the pool, or in a channel's slots.
#[derive(Clone, Copy)]
pub struct BlockRequest {
    pub place: Place,
    pub size: usize,
    /// The stream that the call is ordered on.
    pub stream: Option<Stream>,
    /// The bytes only pass through it, so no reader will map it.
    pub is_staging: bool,
}

impl BlockRequest {
    /// For a new tensor with the tree's one layout, unless the receiver refuses it.
    pub fn for_tensor(tree: &Tree, place: Place, receiver: &dyn Receiver) -> Result<Self> {
        let reach = tree.tensors[0].reach().map_err(|why| error!(InvalidArgument, "{why}"))?;
        receiver.accept(tree, &|_| place.gpu().is_some())?;
        let stream = place.gpu().map(|gpu| receiver.stream(gpu)).transpose()?;
        stream.map_or(Ok(()), Stream::refuse_capture)?;
        Ok(Self { place, size: reach.end as usize, stream, is_staging: false })
    }

    /// The block that was found for it, in use on its stream.
    pub fn view(self, block: Arc<PoolBlock>) -> ViewHandle {
        let view = View::of_block(self.size, block);
        self.stream.inspect(|&stream| view.lease.use_on(stream));
        view
    }
}

/// An uninitialised tensor with that row-major layout.
pub fn empty(layout: Layout, place: Place, receiver: &dyn Receiver) -> Result<Opened> {
    let (tree, _tidy) = (Tree::of(layout), reaper::tidy_guard()?);
    let request = BlockRequest::for_tensor(&tree, place, receiver)?;
    Ok(Opened { tree, views: [request.view(allocate(place, request.size)?)].into() })
}
