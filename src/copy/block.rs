//! Packs copies of storages into blocks of ours, one for each place that they come from.
#![allow(unsafe_code)]

use std::ops::Range;

use super::planner::plan;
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
    moves: Few<(Range<usize>, usize)>,
}

/// The arguments are those of [`plan`].
pub fn plan_blocks(tree: &mut Tree, starts: &[Option<Address>], fit: Fit) -> Few<BlockPlan> {
    plan(tree, starts, fit).chunk_by(|a, b| a.place == b.place).map(BlockPlan::new).collect()
}

impl BlockPlan {
    fn new(runs: &[Run]) -> Self {
        let (storages, moves) = Default::default();
        let mut plan = Self { from: runs[0].place, size: 0, storages, moves };
        for run in runs {
            let base = plan.size.next_multiple_of(ALIGNMENT);
            let offset = |address: usize| base + (address - run.origin);
            let moved =
                |(index, at): &(usize, Range<usize>)| (*index, offset(at.start)..offset(at.end));
            plan.storages.extend(run.storages.iter().map(moved));
            plan.moves.push((run.used.clone(), offset(run.used.start)));
            plan.size = offset(run.used.end);
        }
        plan
    }

    /// Copies from CPU to CPU now, or else enqueues the copies on the stream.
    ///
    /// # Safety
    /// The block has `size` bytes. It and the sources live until the copies have run. A CPU source
    /// of a GPU block is pinned.
    pub unsafe fn run(&self, block: &PoolBlock, stream: Option<Stream>) -> Result<()> {
        let scope = stream.map(|stream| stream.gpu.enter()).transpose()?;
        scope.as_ref().map_or(Ok(()), |scope| block.segment.pin(scope))?;
        for (from, offset) in &self.moves {
            let (to, size) = (block.address() + offset, from.len());
            // SAFETY: the caller's promise. The block is no source, since it was free.
            unsafe {
                match stream.zip(scope.as_ref()) {
                    Some((stream, scope)) => {
                        let (to, from) = ((block.segment.place, to), (self.from, from.start));
                        stream.transfer(scope, to, from, size)?
                    }
                    None => std::ptr::copy_nonoverlapping(from.start as *const u8, to as _, size),
                }
            }
        }
        Ok(())
    }

    /// Copies CPU memory into `staging` now, and enqueues its way from there into a GPU's block.
    ///
    /// # Safety
    /// Both blocks have `size` bytes, and live until the copies have run.
    pub unsafe fn upload(
        &self,
        staging: &PoolBlock,
        block: &PoolBlock,
        stream: Stream,
    ) -> Result<()> {
        let scope = stream.gpu.enter()?;
        staging.segment.pin(&scope)?;
        let mut sent = self.moves[0].1;
        for (from, offset) in &self.moves {
            for start in from.clone().step_by(UPLOAD_STEP) {
                let (at, size) = (offset + (start - from.start), UPLOAD_STEP.min(from.end - start));
                // SAFETY: the caller's promise. Offsets rise, so all below `at + size` is staged.
                unsafe {
                    let staged = (staging.address() + at) as *mut u8;
                    std::ptr::copy_nonoverlapping(start as *const u8, staged, size);
                    if at + size - sent >= UPLOAD_STEP || at + size == self.size {
                        let end = |of: &PoolBlock| (of.segment.place, of.address() + sent);
                        stream.transfer(&scope, end(block), end(staging), at + size - sent)?;
                        sent = at + size;
                    }
                }
            }
        }
        Ok(())
    }
}
