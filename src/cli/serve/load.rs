//! Reads a checkpoint's tensors into one block. Several threads each read a piece into pinned
//! memory and upload it, so the disk and the bus work at once.
#![allow(unsafe_code)]

use std::ops::Range;
use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering};

use indicatif::{DecimalBytes, ProgressBar, ProgressStyle};

use super::shard::StoredTensor;
use crate::Result;
use crate::copy::{ALIGNMENT, Float};
use crate::cuda::{Place, Stream};
use crate::lease::reaper;
use crate::memory::PoolBlock;
use crate::os::{Deadline, stop};
use crate::tensor::{LocalValue, Storage, View, ViewHandle, allocate};
use crate::wire::{Layout, Node};

const PIECE: usize = 4 << 20;
const THREADS: Range<usize> = 4..8;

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

#[derive(Default)]
struct Plan<'a> {
    tensors: Vec<(&'a str, Layout, Range<usize>)>,
    /// Neighbouring parts that span at most `PIECE` bytes of the block.
    pieces: Vec<Vec<Portion<'a>>>,
    size: usize,
}

impl<'a> Plan<'a> {
    fn add(&mut self, tensor: &'a StoredTensor, wanted: Option<Float>) {
        let stored = &tensor.layout.dtype;
        let conversion = Float::of(stored).zip(wanted).filter(|(from, to)| from != to);
        let dtype = conversion.map_or(stored.clone(), |(_, to)| to.dtype());
        let (count, step) = (tensor.size / stored.size(), PIECE / dtype.size());
        let start = self.size.next_multiple_of(ALIGNMENT);
        for first in (0..count).step_by(step) {
            let bytes = |at, size| at + first * size..at + count.min(first + step) * size;
            let (from, to) = (bytes(0, stored.size()), bytes(start, dtype.size()));
            let part = Portion { tensor, conversion, from, to };
            match self.pieces.last_mut() {
                Some(piece) if part.to.end - piece[0].to.start <= PIECE => piece.push(part),
                _ => self.pieces.push(vec![part]),
            }
        }
        self.size = start + count * dtype.size();
        let layout = Layout { dtype, ..tensor.layout.clone() };
        self.tensors.push((&tensor.key, layout, start..self.size));
    }
}

/// One thread's way into the block.
struct Lane<'a> {
    block: &'a PoolBlock,
    upload: Option<(Arc<PoolBlock>, Stream)>,
    scratch: Vec<u8>,
}

impl<'a> Lane<'a> {
    fn new(block: &'a PoolBlock) -> Result<Self> {
        let mut upload = None;
        if let Some(gpu) = block.segment.place.gpu() {
            let (scope, staging) = (gpu.enter()?, allocate(Place::Host, PIECE)?);
            staging.segment.pin(&scope)?;
            upload = Some((staging, Stream::create_for_good(&scope)?));
        }
        Ok(Self { block, upload, scratch: Vec::new() })
    }

    /// Returns how many bytes of the block it has filled.
    fn carry(&mut self, piece: &[Portion]) -> Result<usize> {
        let (start, end) = (piece[0].to.start, piece[piece.len() - 1].to.end);
        let (target, size) = (self.block.address() + start, end - start);
        let address = self.upload.as_ref().map_or(target, |(staging, _)| staging.address());
        // SAFETY: pieces do not overlap and fit the staging block, and no one else has either yet.
        let bytes = unsafe { std::slice::from_raw_parts_mut(address as *mut u8, size) };
        for part in piece {
            part.read(&mut bytes[part.to.start - start..part.to.end - start], &mut self.scratch)?;
        }
        if let Some((_, stream)) = self.upload {
            let (scope, to) = (stream.gpu.enter()?, (self.block.segment.place, target));
            // SAFETY: both blocks outlive the copy, which is awaited here.
            unsafe { stream.transfer(&scope, to, (Place::Host, address), size) }?;
            stream.finish(&scope, Deadline::FOREVER)?;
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
        Ok(())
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

/// Returns a dict of the tensors, the memory that it lies in, and that memory's size.
pub fn load(
    tensors: &[StoredTensor],
    dtype: Option<Float>,
    place: Place,
) -> Result<(LocalValue, ViewHandle, usize)> {
    let (mut plan, _tidy) = (Plan::default(), reaper::tidy_guard()?);
    tensors.iter().for_each(|tensor| plan.add(tensor, dtype));
    let block = allocate(place, plan.size).map_err(|error| {
        let size = DecimalBytes(plan.size as u64);
        error.and(format_args!("The weights need {size}: try another --device or --dtype."))
    })?;
    fill(&block, &plan)?;
    let (memory, mut value) =
        (View::of_block(plan.size, Arc::clone(&block)), LocalValue::default());
    value.tree.nodes.push(Node::Dict(tensors.len() as u32));
    for (key, layout, range) in plan.tensors {
        let range = block.addresses(range);
        value.tree.nodes.push(Node::Str(key.into()));
        // SAFETY: the range lies in the block, which the handle keeps.
        value.push_tensor(layout, unsafe { Storage::new(place, range, Box::new(memory.clone())) });
    }
    Ok((value, memory, plan.size))
}
