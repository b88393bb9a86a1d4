//! Packs copies of storages into one block of ours.
#![allow(unsafe_code)]

use std::ops::Range;

use crate::Result;
use crate::cuda::Stream;

/// Each copy starts at its source's place within this many bytes, so it is as well aligned.
const ALIGNMENT: usize = 256;

/// A storage to copy.
pub struct Source {
    pub storage: usize,
    /// The address that its copy's first byte stands for.
    pub start: usize,
    /// The addresses that its tensors reach. Only these are copied.
    pub used: Range<usize>,
}

/// Where everything goes, as offsets into a block of `size` bytes.
#[derive(Default)]
pub struct Packing {
    pub size: usize,
    /// Each storage's number and range.
    pub storages: Vec<(usize, Range<usize>)>,
    moves: Vec<(Range<usize>, usize)>,
}

impl Packing {
    /// Sources that overlap also overlap in the copy, so what was aliased still is.
    pub fn new(mut sources: Vec<Source>) -> Self {
        sources.sort_unstable_by_key(|source| source.start);
        let mut packing = Self::default();
        // The address at which the present run of overlapping sources starts, and its offset.
        let mut run = (0, 0);
        for Source { storage, start, used } in sources {
            let last = packing.moves.last_mut().filter(|(moved, _)| start < moved.end);
            match last {
                Some((moved, _)) => *moved = moved.start.min(used.start)..moved.end.max(used.end),
                None => {
                    run = (start, packing.size.next_multiple_of(ALIGNMENT) + start % ALIGNMENT);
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

    /// Copies CPU memory now, or enqueues copies of GPU memory on the stream.
    ///
    /// # Safety
    /// `block` is the address of `size` bytes. It and the sources live until the copies have run.
    pub unsafe fn run(&self, block: usize, stream: Option<Stream>) -> Result<()> {
        let scope = stream.map(|stream| stream.gpu.enter()).transpose()?;
        for (from, offset) in &self.moves {
            let (to, size) = (block + offset, from.len());
            // SAFETY: the caller's promise. The block is no source, since it was free.
            unsafe {
                match stream.zip(scope.as_ref()) {
                    Some((stream, scope)) => stream.copy(scope, to, from.start, size)?,
                    None => std::ptr::copy_nonoverlapping(from.start as *const u8, to as _, size),
                }
            }
        }
        Ok(())
    }
}
