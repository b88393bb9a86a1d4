//! Memory of ours, which can be shared across any boundary.

use std::sync::Arc;

use super::{Opened, Receiver, View};
use crate::cuda::{Place, Stream};
use crate::lease::reaper;
use crate::memory::{self, PoolBlock};
use crate::owner::Owner;
use crate::wire::{Layout, Tree};
use crate::{Kind, Result};

/// Takes back what readers and streams have finished with before it asks for more memory.
pub fn allocate(place: Place, size: usize) -> Result<Arc<PoolBlock>> {
    let reclaimed = || {
        reaper::reap_now(&[]);
        Owner::existing().inspect(|owner| owner.sweep_for_memory());
        PoolBlock::reuse(place, size)
    };
    let create = || match PoolBlock::create(place, size) {
        Err(error) if matches!(error.kind, Kind::Cuda | Kind::Resource) => {
            memory::trim(0);
            PoolBlock::create(place, size)
        }
        other => other,
    };
    PoolBlock::reuse(place, size).or_else(reclaimed).map_or_else(create, Ok).map(Arc::new)
}

/// An uninitialised tensor with that row-major layout.
pub fn empty(layout: Layout, place: Place, receiver: &dyn Receiver) -> Result<Opened> {
    empty_in(layout, place, receiver, |size, _| allocate(place, size))
}

/// Like `empty`, in the block that `block` finds for a size and the tensor's stream.
pub fn empty_in(
    layout: Layout,
    place: Place,
    receiver: &dyn Receiver,
    block: impl FnOnce(usize, Option<Stream>) -> Result<Arc<PoolBlock>>,
) -> Result<Opened> {
    let size = layout.reach().map_err(|why| error!(InvalidArgument, "{why}"))?.end as usize;
    let tree = Tree::of(layout);
    receiver.accept(&tree, &|_| place.gpu().is_some())?;
    let _tidy = reaper::tidy_guard()?;
    let stream = place.gpu().map(|gpu| receiver.stream(gpu)).transpose()?;
    stream.map_or(Ok(()), Stream::refuse_capture)?;
    let view = View::of_block(place, size, block(size, stream)?);
    stream.inspect(|&stream| view.lease.use_on(stream));
    Ok(Opened { tree, views: [view].into() })
}
