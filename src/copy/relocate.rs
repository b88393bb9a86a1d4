//! Copies an opened value to the device that its reader wants it on.
#![allow(unsafe_code)]

use std::sync::Arc;

use super::{Fit, Mover, plan_blocks};
use crate::Result;
use crate::cuda::{Place, Stream};
use crate::lease::Lease;
use crate::tensor::{Claim, Located, allocate};
use crate::wire::{Few, Tree};

/// Enqueues copies of the `chosen` storages, and describes those in their place. The
/// lease, which has the originals and is used on `streams`, keeps the copies too.
pub fn relocate(
    tree: &mut Tree,
    located: &mut Few<Located>,
    lease: &mut Lease,
    (to, chosen): (Place, &dyn Fn(usize) -> bool),
    streams: &[Stream],
) -> Result<()> {
    let stream_from = |from: Place| {
        let on = |gpu| *streams.iter().find(|stream| stream.gpu == gpu).expect("it has a stream");
        to.gpu().or(from.gpu()).map(on)
    };
    let mut starts = Few::new();
    for (index, storage) in located.iter_mut().enumerate() {
        let (from, range, backing) = &*storage;
        starts.push(chosen(index).then_some((*from, range.start)));
        if chosen(index) {
            if let Some(((segment, _), stream)) = backing.as_ref().zip(stream_from(*from)) {
                segment.pin(&stream.gpu.enter()?)?;
            }
            *storage = (to, 0..0, None);
        }
    }
    // Rows cannot go from one GPU to another, and the reader has no stream on the first.
    let mover = |from| match (from, to) {
        (Place::Host, Place::Host) => Some(Mover::Cpu),
        (Place::Gpu(_), Place::Gpu(_)) if from != to => None,
        _ => Some(Mover::Driver),
    };
    for plan in plan_blocks(tree, &starts, Fit::AnyDevice, &mover) {
        let (block, stream) = (allocate(to, plan.size)?, stream_from(plan.from));
        lease.kept.blocks.push(Arc::clone(&block));
        // SAFETY: the lease keeps the block and the sources, which are pinned above.
        unsafe { plan.run(&block, stream) }?;
        if let Some(stream) = stream {
            lease.copies.push(Arc::new(stream.mark(&stream.gpu.enter()?)?));
        }
        for (index, range) in plan.storages {
            let backing = (Arc::clone(&block.segment), Claim::Block(Arc::clone(&block)));
            located.resize(located.len().max(index + 1), (to, 0..0, None));
            located[index] = (to, block.addresses(range), Some(backing));
        }
    }
    Ok(())
}
