//! Memory of ours, which can be shared across any boundary.

use std::sync::Arc;

use super::view::Claim;
use super::{Opened, Streams, View};
use crate::cuda::Place;
use crate::manifest::{Dtype, Layout, Tree};
use crate::memory::{self, Block};
use crate::peer::{Kept, Lease, Owner, reaper};
use crate::{Kind, Result};

/// Takes back what readers and streams have finished with before it asks for more memory.
pub(super) fn allocate(place: Place, size: usize) -> Result<Arc<Block>> {
    let reclaimed = || {
        reaper::reap_now();
        Owner::existing().inspect(|owner| owner.sweep_for_memory());
        Block::reuse(place, size)
    };
    let create = || match Block::create(place, size) {
        Err(error) if matches!(error.kind, Kind::Cuda | Kind::Resource) => {
            memory::trim(0);
            Block::create(place, size)
        }
        other => other,
    };
    Block::reuse(place, size).or_else(reclaimed).map_or_else(create, Ok).map(Arc::new)
}

/// An uninitialised row-major tensor.
pub fn empty(shape: &[i64], dtype: Dtype, place: Place, streams: Streams) -> Result<Opened> {
    let layout = Layout::new(dtype, shape, None);
    let size = layout.reach().map_err(|why| error!(InvalidArgument, "{why}"))?.end as usize;
    let _attention = reaper::attention()?;
    let stream = place.gpu().map(streams).transpose()?;
    stream.map(|stream| stream.enter()).transpose()?;
    let block = (size > 0).then(|| allocate(place, size)).transpose()?;
    let lease = Lease::new(Kept { blocks: block.iter().cloned().collect(), ..Kept::default() });
    stream.inspect(|&stream| lease.use_on(stream));
    let start = block.as_ref().map_or(0, |block| block.address());
    let backing = block.map(|block| (Arc::clone(&block.segment), Claim::Block(block)));
    let view = View::create(place, start..start + size, Arc::new(lease), backing);
    Ok(Opened { tree: Tree::of(layout), views: [view].into() })
}
