//! Packs copies of storages into blocks of ours, one for each place that they come from.
#![allow(unsafe_code)]

use std::ops::Range;

use crate::Result;
use crate::cuda::{Place, Stream};
use crate::memory::PoolBlock;
use crate::wire::{Few, Reach, Tree};

/// Each copy starts on such a boundary, as JAX needs, plus its source's place within 16 bytes.
const ALIGNMENT: usize = 256;
/// A copy keeps a tensor's offset, unless the bytes before the tensor would waste more than this.
const MAX_PADDING: i64 = 2 << 20;
/// An upload goes in pieces of this size, so that the GPU takes one while the CPU stages the next.
const UPLOAD_STEP: usize = 2 << 20;

/// A storage to copy.
struct CopySource {
    place: Place,
    storage: usize,
    /// The address that its copy's first byte stands for.
    start: usize,
    /// The addresses that its tensors reach. Only these are copied.
    used: Range<usize>,
    /// It is not aligned to its dtype, and its copy must be.
    realign: bool,
}

/// Where everything from one place goes, as offsets into a block of `size` bytes.
pub struct BlockPlan {
    pub from: Place,
    pub size: usize,
    /// Each storage's number and range.
    pub storages: Few<(usize, Range<usize>)>,
    moves: Few<(Range<usize>, usize)>,
}

/// Plans copies of what the tensors reach. `starts` has the place and address of each storage
/// that is to be copied. CPU memory `for_gpu` is laid out as GPU memory is; otherwise its padding
/// is never touched, and so costs nothing.
pub fn plan(tree: &mut Tree, starts: &[Option<(Place, usize)>], for_gpu: bool) -> Few<BlockPlan> {
    let source = |(storage, reach): (usize, Option<Reach>)| {
        let ((place, start), Reach { bytes, widest }) = starts[storage].zip(reach)?;
        let (used, realign) =
            (start + bytes.start..start + bytes.end, for_gpu && !start.is_multiple_of(widest));
        Some(CopySource { place, storage, start, used, realign })
    };
    let sources: Few<_> = tree.reaches(starts.len()).into_iter().enumerate().map(source).collect();
    let cut = |source: &CopySource| match (source.used.start - source.start) as i64 {
        padding if padding > MAX_PADDING && (for_gpu || source.place != Place::Host) => {
            padding - padding % ALIGNMENT as i64
        }
        _ => 0,
    };
    for tensor in &mut tree.tensors {
        let bytes = sources[tensor.storage as usize].as_ref().map_or(0, cut);
        tensor.offset = (tensor.offset - bytes / tensor.dtype.size() as i64).max(0);
    }
    let trimmed =
        |source: CopySource| CopySource { start: source.start + cut(&source) as usize, ..source };
    let mut sources: Few<CopySource> = sources.into_iter().flatten().map(trimmed).collect();
    sources.sort_unstable_by_key(|source| (source.place.ordinal(), source.realign, source.start));
    sources.chunk_by(|a, b| a.place == b.place).map(BlockPlan::new).collect()
}

impl BlockPlan {
    /// Sources that overlap also overlap in the copy, so what was aliased still is.
    fn new(sources: &[CopySource]) -> Self {
        let (storages, moves) = Default::default();
        let mut packing = Self { from: sources[0].place, size: 0, storages, moves };
        // The address at which the present run of overlapping sources starts, and its offset.
        let mut run = (0, 0);
        for &CopySource { storage, start, ref used, realign, .. } in sources {
            let last = packing.moves.last_mut().filter(|(moved, _)| start < moved.end && !realign);
            match last {
                Some((moved, _)) => *moved = moved.start.min(used.start)..moved.end.max(used.end),
                None => {
                    let lead = if realign { 0 } else { start % 16 };
                    run = (start, packing.size.next_multiple_of(ALIGNMENT) + lead);
                    packing.moves.push((used.clone(), 0));
                }
            }
            let offset = |address: usize| run.1 + (address - run.0);
            let (moved, to) = packing.moves.last_mut().expect("one was found or pushed");
            (*to, packing.size) = (offset(moved.start), offset(moved.end));
            packing.storages.push((storage, offset(start)..offset(used.end)));
        }
        packing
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
