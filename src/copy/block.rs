//! Packs copies of storages into blocks of ours, one for each place that they come from.
#![allow(unsafe_code)]

use std::ops::Range;
use std::ptr::copy_nonoverlapping;

use super::gather::Gather;
use super::planner::{Movers, plan};
use super::{ALIGNMENT, Fit, Run};
use crate::Result;
use crate::cuda::{Address, Place, Stream};
use crate::memory::PoolBlock;
use crate::wire::{Few, Tree};

/// An upload goes in pieces of this size, so that the GPU takes one while the CPU stages the next.
const UPLOAD_STEP: usize = 2 << 20;

/// Where everything from one place goes, as offsets into a block of `size` bytes.
pub struct BlockPlan {
    pub from: Place,
    pub size: usize,
    /// Each storage's number and range.
    pub storages: Few<(usize, Range<usize>)>,
    /// What goes to each offset: those addresses, or else the elements of a view.
    moves: Few<(Range<usize>, Option<Box<Gather>>, usize)>,
}

/// The arguments are those of [`plan`].
pub fn plan_blocks(
    tree: &mut Tree,
    starts: &[Option<Address>],
    fit: Fit,
    movers: Movers,
) -> Few<BlockPlan> {
    plan(tree, starts, fit, movers)
        .chunk_by_mut(|a, b| a.place == b.place)
        .map(BlockPlan::new)
        .collect()
}

impl BlockPlan {
    fn new(runs: &mut [Run]) -> Self {
        let (storages, moves) = Default::default();
        let mut plan = Self { from: runs[0].place, size: 0, storages, moves };
        for run in runs {
            let base = plan.size.next_multiple_of(ALIGNMENT);
            let offset = |address: usize| base + (address - run.origin);
            let moved =
                |(index, at): &(usize, Range<usize>)| (*index, offset(at.start)..offset(at.end));
            plan.storages.extend(run.storages.iter().map(moved));
            plan.moves.push((run.used.clone(), run.gather.take(), offset(run.used.start)));
            plan.size = offset(run.used.end);
        }
        plan
    }

    /// Whether it takes copies of rows, which cannot go from one GPU to another.
    pub fn gathers(&self) -> bool {
        self.moves.iter().any(|(_, gather, _)| gather.is_some())
    }

    /// Copies from CPU to CPU now, or else enqueues the copies on the stream.
    ///
    /// # Safety
    /// The block has `size` bytes. It and the sources live until the copies have run. A CPU source
    /// of a GPU block is pinned. With a stream, it was planned for the driver.
    pub unsafe fn run(&self, block: &PoolBlock, stream: Option<Stream>) -> Result<()> {
        let scope = stream.map(|stream| stream.gpu.enter()).transpose()?;
        scope.as_ref().map_or(Ok(()), |scope| block.segment.pin(scope))?;
        for (from, gather, offset) in &self.moves {
            let (to, size) = ((block.segment.place, block.address() + offset), from.len());
            // SAFETY: the caller's promise. The block is no source, since it was free.
            unsafe {
                match (stream.zip(scope.as_ref()), gather) {
                    (Some((stream, scope)), None) => {
                        stream.transfer(scope, to, (self.from, from.start), size)?
                    }
                    (Some((stream, _)), Some(gather)) => gather.enqueue(stream, to, self.from)?,
                    (None, None) => copy_nonoverlapping(from.start as *const u8, to.1 as _, size),
                    (None, Some(gather)) => gather.copy(to.1),
                }
            }
        }
        Ok(())
    }

    /// Copies into `staging`, which lies where the sources do, and enqueues the way from there into
    /// a GPU's block. CPU memory is copied now.
    ///
    /// # Safety
    /// Both blocks have `size` bytes. They and a GPU's sources live until the copies have run.
    pub unsafe fn upload(
        &self,
        staging: &PoolBlock,
        block: &PoolBlock,
        stream: Stream,
    ) -> Result<()> {
        let scope = stream.gpu.enter()?;
        staging.segment.pin(&scope)?;
        let send = |bytes: Range<usize>| {
            let end = |of: &PoolBlock| (of.segment.place, of.address() + bytes.start);
            // SAFETY: the caller's promise.
            unsafe { stream.transfer(&scope, end(block), end(staging), bytes.len()) }
        };
        let mut sent = self.moves[0].2;
        if self.from != Place::Host {
            // SAFETY: the caller's promise.
            return unsafe { self.run(staging, Some(stream)) }.and_then(|()| send(sent..self.size));
        }
        for (from, gather, offset) in &self.moves {
            let step = if gather.is_some() { from.len() } else { UPLOAD_STEP };
            for start in from.clone().step_by(step) {
                let (at, size) = (offset + (start - from.start), step.min(from.end - start));
                let staged = staging.address() + at;
                // SAFETY: the caller's promise.
                unsafe {
                    match gather {
                        Some(gather) => gather.copy(staged),
                        None => copy_nonoverlapping(start as *const u8, staged as _, size),
                    }
                }
                // Offsets rise, so all below `at + size` is staged.
                if at + size - sent >= UPLOAD_STEP || at + size == self.size {
                    send(sent..at + size)?;
                    sent = at + size;
                }
            }
        }
        Ok(())
    }
}
