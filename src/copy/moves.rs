//! Copies and converts many tensors into one block: by one launch, or by a few threads.
#![allow(unsafe_code)]

use std::slice::{from_raw_parts, from_raw_parts_mut};
use std::sync::atomic::{AtomicUsize, Ordering};
use std::thread;

use super::tiles::{Move, Tiles};
use crate::Result;
use crate::cuda::{Gpu, Kernel, Place, Stream};
use crate::memory::PoolBlock;
use crate::os::debug;

/// So many plain copies go by a driver call each, since loading the kernel waits for the GPU.
const MAX_CALLS: usize = 16;
/// What a thread takes at a time.
const PIECE: usize = 2 << 20;
/// A thread is worth starting for so many bytes.
const PER_THREAD: usize = 4 << 20;
/// More would only wait for memory.
const MAX_THREADS: usize = 8;

/// Made once, and run for any number of blocks.
pub struct Moves {
    place: Place,
    /// Where the last target ends.
    size: usize,
    way: Transport,
}

enum Transport {
    /// Pieces, and the number of threads that share them.
    Threads(Vec<Move>, usize),
    Calls(Vec<Move>),
    Launch(Tiles),
}

/// A misaligned access would end the GPU's context.
fn check(place: Place, one: &Move) -> Result<()> {
    let (from, to) = one.widths();
    let is_aligned = one.from.start.is_multiple_of(from) && one.to.is_multiple_of(to);
    if !one.from.len().is_multiple_of(from) || !(is_aligned || place == Place::Host) {
        bail!(
            InvalidArgument,
            "a tensor on {place} cannot be converted, because its memory is not aligned to its \
             dtype. Clone it first."
        );
    }
    Ok(())
}

fn pieces(one: &Move) -> impl Iterator<Item = Move> {
    let ((from, to), step) = (one.widths(), one.count_in(PIECE));
    (0..one.count()).step_by(step).map(move |first| {
        let start = one.from.start + first * from;
        let from = start..one.from.end.min(start + step * from);
        Move { from, to: one.to + first * to, conversion: one.conversion }
    })
}

impl Transport {
    fn on_cpu(moves: &[Move]) -> Self {
        let size: usize = moves.iter().map(|one| one.from.len().max(one.target().len())).sum();
        let threads = match (size / PER_THREAD).min(MAX_THREADS) {
            ..2 => 1,
            wanted => thread::available_parallelism().map_or(1, |cores| wanted.min(cores.get())),
        };
        Self::Threads(moves.iter().flat_map(pieces).collect(), threads)
    }

    fn on_gpu(gpu: &'static Gpu, moves: Vec<Move>) -> Result<Self> {
        let converts = moves.iter().any(|one| one.conversion.is_some());
        if !converts && moves.len() <= MAX_CALLS {
            return Ok(Self::Calls(moves));
        }
        let scope = gpu.enter()?;
        let error = match Kernel::get(&scope) {
            Ok(Ok(kernel)) => return Tiles::upload(&scope, kernel, &moves).map(Self::Launch),
            Ok(Err(failure)) => error!(
                Unsupported,
                "converting a dtype on a GPU needs a kernel, which this driver cannot compile: \
                 {failure}. Unset CUDA_DISABLE_PTX_JIT and check that the driver's \
                 libnvidia-ptxjitcompiler.so.1 is installed, or convert the tensors first."
            ),
            Err(error) => error,
        };
        if converts {
            return Err(error);
        }
        debug!("with no kernel, {} copies take a driver call each: {error}", moves.len());
        Ok(Self::Calls(moves))
    }
}

/// # Safety
/// The sources and the targets are CPU memory, and no target overlaps a source or another target.
unsafe fn run_on_cpu(pieces: &[Move], threads: usize, target: usize) {
    let next = AtomicUsize::new(0);
    let work = || {
        // Relaxed: only uniqueness matters, and the scope's end orders the writes.
        while let Some(piece) = pieces.get(next.fetch_add(1, Ordering::Relaxed)) {
            // SAFETY: the caller's promise.
            let (from, into) = unsafe {
                let into = from_raw_parts_mut((target + piece.to) as _, piece.target().len());
                (from_raw_parts(piece.from.start as _, piece.from.len()), into)
            };
            match piece.conversion {
                Some((float, to)) => float.convert(from, to, into),
                None => into.copy_from_slice(from),
            }
        }
    };
    thread::scope(|scope| {
        for _ in 1..threads {
            // One that cannot start leaves its share to the others.
            let _ = thread::Builder::new().name("cudashare-move".into()).spawn_scoped(scope, work);
        }
        work();
    });
}

impl Moves {
    /// The sources and the target lie in `place`. The first that need a GPU's kernel may wait for
    /// all of the process's work there.
    pub fn new(place: Place, mut moves: Vec<Move>) -> Result<Self> {
        for one in &mut moves {
            one.conversion.take_if(|(from, to)| from == to);
            check(place, one)?;
        }
        let size = moves.iter().map(|one| one.target().end).max().unwrap_or(0);
        let way = match place {
            Place::Host => Transport::on_cpu(&moves),
            Place::Gpu(gpu) => Transport::on_gpu(gpu, moves)?,
        };
        Ok(Self { place, size, way })
    }

    /// Copies now on the CPU, which takes no stream, or else enqueues the copies on the stream.
    ///
    /// # Safety
    /// No target overlaps a source or another target. The stream is of the place's GPU, and `self`,
    /// the block and the sources live until it has passed.
    pub unsafe fn run(&self, block: &PoolBlock, stream: Option<Stream>) -> Result<()> {
        assert!(block.segment.place == self.place && block.size() >= self.size);
        let (place, target) = (self.place, block.address());
        let enter = || {
            let stream = stream.expect("a GPU's moves are given a stream");
            stream.gpu.enter().map(|scope| (scope, stream))
        };
        // SAFETY: the caller's promise, and the targets lie in the block.
        unsafe {
            match &self.way {
                Transport::Threads(pieces, threads) => run_on_cpu(pieces, *threads, target),
                Transport::Calls(moves) if moves.is_empty() => {}
                Transport::Calls(moves) => {
                    let (scope, stream) = enter()?;
                    for Move { from, to, .. } in moves {
                        let to = (place, target + to);
                        stream.transfer(&scope, to, (place, from.start), from.len())?;
                    }
                }
                Transport::Launch(tiles) => {
                    let (scope, stream) = enter()?;
                    tiles.launch(&scope, stream, target)?;
                }
            }
        }
        Ok(())
    }
}
