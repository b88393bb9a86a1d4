//! Reads a checkpoint's tensors into one block. Several threads each read a piece into pinned
//! memory and upload it, so the disk and the bus work at once.
#![allow(unsafe_code)]

use std::ops::Range;
use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering};

use indicatif::{ProgressBar, ProgressStyle};

use super::shard::StoredTensor;
use crate::Result;
use crate::copy::Float;
use crate::cuda::{Event, Gpu, Place, Stream};
use crate::memory::PoolBlock;
use crate::os::{Deadline, stop};
use crate::share::BlankSnapshot;
use crate::tensor::allocate;
use crate::wire::{Dtype, Layout, Node, Tree};

/// Small, since pinning a MiB takes as long as uploading 50.
const PIECE: usize = 1 << 20;
const THREADS: Range<usize> = 4..14;

/// Some elements of one tensor.
struct Portion<'a> {
    tensor: &'a StoredTensor,
    conversion: Option<(Float, Float)>,
    /// Their bytes in the tensor as it is stored, and in the block.
    from: Range<usize>,
    to: Range<usize>,
}

impl Portion<'_> {
    fn read(&self, into: &mut [u8], scratch: &mut Vec<u8>) -> Result<()> {
        let (shard, offset) = (&self.tensor.shard, self.tensor.offset + self.from.start as u64);
        let Some((from, to)) = self.conversion else { return shard.read(into, offset) };
        scratch.resize(self.from.len(), 0);
        shard.read(scratch, offset).map(|()| from.convert(scratch, to, into))
    }
}

/// Neighbouring portions that span at most `PIECE` bytes of the block, and where the last ends.
#[derive(Default)]
struct Plan<'a> {
    pieces: Vec<Vec<Portion<'a>>>,
    size: usize,
}

impl<'a> Plan<'a> {
    /// Tensors are added in the order of their `start`s.
    fn add(&mut self, tensor: &'a StoredTensor, dtype: &Dtype, start: usize) {
        let stored = &tensor.layout.dtype;
        let conversion = Float::of(stored).zip(Float::of(dtype)).filter(|(from, to)| from != to);
        let (count, step) = (tensor.size / stored.size(), PIECE / dtype.size());
        for first in (0..count).step_by(step) {
            let bytes = |at, size| at + first * size..at + count.min(first + step) * size;
            let (from, to) = (bytes(0, stored.size()), bytes(start, dtype.size()));
            let part = Portion { tensor, conversion, from, to };
            self.size = part.to.end;
            match self.pieces.last_mut() {
                Some(piece) if part.to.end - piece[0].to.start <= PIECE => piece.push(part),
                _ => self.pieces.push(vec![part]),
            }
        }
    }
}

/// Pinned room for two pieces, so that one is read while the other is uploaded.
struct Staging {
    block: Arc<PoolBlock>,
    stream: Stream,
    /// The end of each half's upload, and the half whose turn it is.
    uploads: [Option<Event>; 2],
    turn: usize,
}

impl Drop for Staging {
    /// Both ends of an upload outlive it.
    fn drop(&mut self) {
        let _ = self.finish();
    }
}

impl Staging {
    fn new(gpu: &'static Gpu) -> Result<Self> {
        let (scope, block) = (gpu.enter()?, allocate(Place::Host, 2 * PIECE)?);
        // The driver would take these page faults under a lock that all the threads need.
        // SAFETY: the block is ours alone.
        unsafe { (block.address() as *mut u8).write_bytes(0, 2 * PIECE) };
        block.segment.pin(&scope)?;
        Ok(Self { block, stream: Stream::create_apart(&scope)?, uploads: [None, None], turn: 0 })
    }

    /// The address of a half that is free.
    fn take(&mut self) -> Result<usize> {
        self.turn ^= 1;
        self.uploads[self.turn].take().map(|upload| upload.wait(Deadline::FOREVER)).transpose()?;
        Ok(self.block.address() + self.turn * PIECE)
    }

    fn finish(&self) -> Result<()> {
        self.stream.finish(&self.stream.gpu.enter()?, Deadline::FOREVER).map(drop)
    }
}

/// One thread's way into the block.
struct Lane<'a> {
    block: &'a PoolBlock,
    staging: Option<Staging>,
    scratch: Vec<u8>,
}

impl<'a> Lane<'a> {
    fn new(block: &'a PoolBlock) -> Result<Self> {
        let staging = block.segment.place.gpu().map(Staging::new).transpose()?;
        Ok(Self { block, staging, scratch: Vec::new() })
    }

    /// Returns how many bytes of the block it has filled, or will have at `Staging::finish`.
    fn carry(&mut self, piece: &[Portion]) -> Result<usize> {
        let (start, end) = (piece[0].to.start, piece[piece.len() - 1].to.end);
        let (target, size) = (self.block.address() + start, end - start);
        let address = self.staging.as_mut().map_or(Ok(target), Staging::take)?;
        // SAFETY: pieces do not overlap and fit a staging half, and no one else uses either.
        let bytes = unsafe { std::slice::from_raw_parts_mut(address as *mut u8, size) };
        for part in piece {
            part.read(&mut bytes[part.to.start - start..part.to.end - start], &mut self.scratch)?;
        }
        if let Some(Staging { stream, uploads, turn, .. }) = &mut self.staging {
            let (scope, to) = (stream.gpu.enter()?, (self.block.segment.place, target));
            // SAFETY: both blocks outlive the staging, whose drop waits for the copy.
            unsafe { stream.transfer(&scope, to, (Place::Host, address), size) }?;
            uploads[*turn] = Some(stream.mark(&scope)?);
        }
        Ok(size)
    }
}

fn fill(block: &PoolBlock, plan: &Plan) -> Result<()> {
    let template = "Loading {wide_bar} {decimal_bytes} of {decimal_total_bytes}, {eta} left";
    let style = ProgressStyle::with_template(template).expect("the template is valid");
    let (bar, next) = (ProgressBar::new(plan.size as u64).with_style(style), AtomicUsize::new(0));
    let work = || {
        let mut lane = Lane::new(block)?;
        // Relaxed: only uniqueness matters, and joining the threads orders their work.
        while let Some(piece) = plan.pieces.get(next.fetch_add(1, Ordering::Relaxed)) {
            if stop::requested().is_some() {
                bail!(Interrupted, "a signal ended the loading.");
            }
            bar.inc(lane.carry(piece)? as u64);
        }
        lane.staging.as_ref().map_or(Ok(()), Staging::finish)
    };
    let end_the_others = |_: &_| next.store(plan.pieces.len(), Ordering::Relaxed);
    let cores = std::thread::available_parallelism().map_or(1, usize::from);
    let count = cores.clamp(THREADS.start, THREADS.end).min(plan.pieces.len());
    let outcome = std::thread::scope(|scope| {
        let start = |_| scope.spawn(|| work().inspect_err(end_the_others));
        let threads: Vec<_> = (0..count).map(start).collect();
        threads.into_iter().try_for_each(|thread| thread.join().expect("it does not panic"))
    });
    bar.finish_and_clear();
    outcome
}

/// A dict of the tensors, each with a storage of its own.
pub fn describe(tensors: &[StoredTensor], wanted: Option<Float>) -> Tree {
    let mut tree = Tree { nodes: [Node::Dict(tensors.len() as u32)].into(), ..Tree::default() };
    for (storage, StoredTensor { key, layout, .. }) in (0..).zip(tensors) {
        let dtype = Float::of(&layout.dtype).and(wanted).map_or(layout.dtype.clone(), Float::dtype);
        tree.nodes.extend([Node::Str(key.as_str().into()), Node::Tensor]);
        tree.tensors.push(Layout { storage, dtype, ..layout.clone() });
    }
    tree
}

/// Fills a snapshot of what `describe` gave. Returns its size.
pub fn load(tensors: &[StoredTensor], snapshot: &BlankSnapshot, place: Place) -> Result<usize> {
    let Some(block) = snapshot.block(place) else { return Ok(0) };
    let mut targets: Vec<_> = tensors.iter().zip(snapshot.positions()).collect();
    targets.sort_by_key(|&(_, (_, start))| start);
    let mut plan = Plan::default();
    targets.into_iter().for_each(|(tensor, (dtype, start))| plan.add(tensor, dtype, start));
    fill(block, &plan).map(|()| plan.size)
}
