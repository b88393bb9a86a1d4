//! Moves storages into our own memory: `share_memory_`.
//!
//! A storage keeps its identity and gets another pointer, so every tensor over it follows. That
//! needs no shim. Storages go in batches of one block each, which bounds both the descriptors and
//! the extra memory. A batch is copied and waited for before its pointers change. So an error
//! leaves each storage whole, and no stream can find the new bytes unwritten.
#![allow(unsafe_code)]

use std::collections::{BTreeMap, BTreeSet};
use std::ops::Range;
use std::sync::Arc;
use std::thread::{self, ThreadId};
use std::time::Duration;

use super::data_ptr::StorageFields;
use super::{allocator, deleter, file_at, pin};
use crate::Result;
use crate::cuda::{Place, Stream};
use crate::lease::{Kept, Lease, reaper};
use crate::memory::{Role, lent};
use crate::os::{Deadline, Global};
use crate::owner::Owner;
use crate::tensor::{Claim, PickStream, TORCH_CACHE, View, allocate};

/// As torch's CUDA allocator aligns.
const ALIGNMENT: usize = 512;
const SMALLEST_BATCH: usize = 32 << 20;
/// A batch may hold this fraction of the whole, so there are at most twice as many.
const BATCHES: usize = 128;
/// How long the pins of what has just ended get to go.
const UNPINNING: Duration = Duration::from_millis(200);

const LENT_TO_NUMPY: &str = "share_memory_ has moved a CPU storage that a NumPy array may be \
    using, since torch may not resize it and a tensor elsewhere refers to it. Such an array keeps \
    the old bytes, which stay allocated. Call numpy() after share_memory_, or first drop the \
    arrays and other tensors of that storage.";
const NO_RECORD_STREAM: &str = "Tensor.record_stream does nothing for what share_memory_ has \
    moved, since this torch's libc10_cuda.so has no symbols. Use cudashare.record_stream, or keep \
    the tensors until every stream has finished with them.";

/// A tensor, as a binding has found it.
pub struct Movable {
    /// Its `c10::TensorImpl`.
    pub tensor: usize,
    /// Its `c10::StorageImpl`.
    pub storage: usize,
    pub place: Place,
    pub range: Range<usize>,
}

/// A storage that is to move.
struct Move {
    storage: usize,
    fields: &'static StorageFields,
    place: Place,
    range: Range<usize>,
    /// Something that knows only the old address may go on using it.
    is_aliased: bool,
}

/// One thread moves at a time, or it could copy from bytes that another has just freed.
struct MovingTurn;

static MOVER: Global<Option<ThreadId>> = Global::new();

impl MovingTurn {
    /// No lock will do, since a signal handler may run during a turn.
    fn take() -> Result<Self> {
        let this = thread::current().id();
        if *MOVER.lock() == Some(this) {
            bail!(Unsupported, "share_memory_ was called from within itself. Call it afterwards.");
        }
        let taken = || Ok((*MOVER.lock().get_or_insert(this) == this).then_some(()));
        Deadline::FOREVER.until(taken).map(|_| Self)
    }
}

impl Drop for MovingTurn {
    fn drop(&mut self) {
        *MOVER.lock() = None;
    }
}

/// Whether these bytes are ours already. Those of another process are refused.
pub fn is_ours(place: Place, range: &Range<usize>) -> Result<bool> {
    let views = View::covering(range);
    let has = |role| views.iter().flat_map(|view| &view.backing).any(|(of, _)| of.role == role);
    if range.is_empty() || has(Role::Pooled) || place != Place::Host && lent::has(range) {
        return Ok(true);
    }
    match has(Role::Imported) {
        true => Err(refusal(OPENED)),
        false if views.is_empty() => Ok(false),
        false => Err(refusal(SHARED)),
    }
}

const OPENED: &str = "it was opened from another process, whose writes it would no longer see. \
    Call share_memory_ in that process before it shares, or move a clone.";
const SHARED: &str = "it is shared in place already, and its readers would keep the old bytes. \
    Call share_memory_ before you share, publish or queue it, or once its tokens are released and \
    its names withdrawn. A queue or a pickle shares it for good: move a clone.";

fn refusal(why: &str) -> crate::Error {
    error!(NotShareable, "share_memory_ cannot move a storage of this value: {why}")
}

impl Move {
    /// `None` where it is in place. `references` counts those that the caller knows of.
    ///
    /// # Safety
    /// The storage outlives the result.
    unsafe fn of(
        &Movable { storage, place, ref range, .. }: &Movable,
        references: usize,
    ) -> Result<Option<Self>> {
        if is_ours(place, range)? {
            return Ok(None);
        }
        // SAFETY: the caller's promise.
        let Some(fields) = (unsafe { StorageFields::of(storage, range.start, range.len()) }) else {
            bail!(
                Unsupported,
                "share_memory_ does not find this tensor's bytes in its storage. Another thread \
                 has changed it, or this torch lays its storages out in a new way. Copy it into \
                 cudashare.empty_like(x)."
            );
        };
        let (pointer, is_resizable) = (&fields.pointer, fields.is_resizable());
        let free = pin::real_deleter(pointer);
        // SAFETY: the caller's promise.
        if let Some(handle) = unsafe { deleter::handle(free, pointer.context()) } {
            handle.get("tensor")?;
            return Err(refusal("it wraps a pointer that is not torch's. Wrap it with copy=True."));
        }
        // Torch's plain allocators need no context but the address.
        let is_special = pointer.context() != range.start && pointer.context() != 0;
        let is_of_cuda = || file_at(free).is_some_and(|file| file.ends_with("libtorch_cuda.so"));
        let why = match place {
            _ if fields.is_received() => Some(OPENED),
            _ if !is_special => None,
            Place::Gpu(_) => (is_resizable && !allocator::is_pluggable()).then_some(
                "torch's own sharing has sent it, and its readers would keep the old bytes. Move \
                 a clone.",
            ),
            Place::Host if pointer.is_mapped_file() => Some(
                "it is in torch's shared memory or a mapped file, where others would keep the old \
                 bytes. Move a clone.",
            ),
            Place::Host => is_of_cuda().then_some(
                "it is pinned, which it would no longer be, and a copy on its way there would be \
                 lost. Move a clone.",
            ),
        };
        // `Tensor.numpy` forbids resizing, and gives its array a tensor of its own.
        // SAFETY: the caller's promise.
        let has_others = unsafe { StorageFields::references(storage) } > references;
        let is_aliased = place == Place::Host && !is_resizable && has_others;
        let this = Self { storage, fields, place, range: range.clone(), is_aliased };
        why.map_or(Ok(Some(this)), |why| Err(refusal(why)))
    }

    fn room(&self) -> usize {
        self.range.len().next_multiple_of(ALIGNMENT)
    }
}

/// Moves each storage that is not ours, or refuses before it has moved any. Returns warnings.
///
/// # Safety
/// The caller holds one reference to each storage, besides those of the tensors.
pub unsafe fn share_memory(tensors: &[Movable], streams: PickStream) -> Result<Vec<&'static str>> {
    let (_turn, _tidy) = (MovingTurn::take()?, reaper::tidy_guard()?);
    let mut users: BTreeMap<usize, (&Movable, BTreeSet<usize>)> = BTreeMap::new();
    for one in tensors {
        users.entry(one.storage).or_insert((one, BTreeSet::new())).1.insert(one.tensor);
    }
    // SAFETY: the caller's promise.
    let found = users.values().map(|(one, tensors)| unsafe { Move::of(one, tensors.len() + 1) });
    let mut moves: Vec<_> = found.filter_map(Result::transpose).collect::<Result<_>>()?;
    // By address, so that torch's segments fall empty one after another.
    moves.sort_by_key(|one| (one.place.ordinal(), one.range.start));
    if !moves.is_sorted_by(|a, b| a.place != b.place || a.range.end <= b.range.start) {
        return Err(refusal(
            "it overlaps another, and the two would come apart. Use views of one.",
        ));
    }
    let stream = |of: &[Move]| of[0].place.gpu().map(streams).transpose();
    let places = moves.chunk_by(|a, b| a.place == b.place);
    let places: Vec<_> = places.map(|of| Ok((stream(of)?, of))).collect::<Result<_>>()?;
    let streams: Vec<_> = places.iter().filter_map(|(stream, _)| *stream).collect();
    streams.iter().try_for_each(|stream| stream.refuse_capture())?;
    refuse_pinned(&moves, &streams)?;
    let warnings = [
        (!streams.is_empty() && !pin::keeps_record_stream()?).then_some(NO_RECORD_STREAM),
        moves.iter().any(|one| one.is_aliased).then_some(LENT_TO_NUMPY),
    ];
    places.into_iter().try_for_each(|(stream, moves)| move_all(moves, stream))?;
    Ok(warnings.into_iter().flatten().collect())
}

/// A copy in flight pins its source too, as does a token that has only just ended.
fn refuse_pinned(moves: &[Move], streams: &[Stream]) -> Result<()> {
    let is_free = || !moves.iter().any(|one| pin::is_pinned(one.storage, one.fields));
    if is_free() {
        return Ok(());
    }
    streams.iter().try_for_each(|&stream| finish(stream))?;
    let swept = || {
        reaper::reap_now(&[]);
        Owner::existing().inspect(|owner| owner.sweep_all());
        Ok(is_free().then_some(()))
    };
    Deadline::after(UNPINNING).until(swept)?.ok_or_else(|| refusal(SHARED))
}

fn finish(stream: Stream) -> Result<()> {
    let end = stream.mark(&stream.enter()?)?;
    end.wait(Deadline::FOREVER).map(drop)
}

/// The storages of one place.
fn move_all(mut moves: &[Move], stream: Option<Stream>) -> Result<()> {
    let limit = SMALLEST_BATCH.max(moves.iter().map(Move::room).sum::<usize>() / BATCHES);
    let mut freed = 0;
    while !moves.is_empty() {
        let mut size = 0;
        let fitting = moves.iter().take_while(|one| {
            size += one.room();
            size <= limit
        });
        let (batch, rest) = moves.split_at(fitting.count().max(1));
        (freed, moves) = (freed + move_batch(batch, stream)?, rest);
        // Torch would keep the old bytes in its cache, where our next block cannot use them.
        if stream.is_some() && freed >= SMALLEST_BATCH / 2 {
            TORCH_CACHE.get().into_iter().for_each(|empty| empty());
            freed = 0;
        }
    }
    Ok(())
}

/// Returns its size.
fn move_batch(batch: &[Move], stream: Option<Stream>) -> Result<usize> {
    let (place, size) = (batch[0].place, batch.iter().map(Move::room).sum());
    let block = allocate(place, size)?;
    let lease = Lease::new(Kept { blocks: [Arc::clone(&block)].into(), ..Kept::default() });
    let lease = Arc::new(lease);
    // The old bytes needed no `record_stream` where they were allocated, as a rule by default.
    stream.iter().flat_map(|&s| [s, Stream::legacy(s.gpu)]).for_each(|stream| lease.use_on(stream));
    let starts = batch.iter().scan(block.address(), |next, one| {
        Some((one, std::mem::replace(next, *next + one.room())))
    });
    for (Move { range, .. }, to) in starts.clone() {
        // SAFETY: the lease keeps the block until the stream has passed, and the storage keeps its
        // bytes. After Ctrl-C torch may free those, but then nothing reads the copy.
        unsafe {
            match stream {
                Some(on) => {
                    on.transfer(&on.enter()?, (place, to), (place, range.start), range.len())?
                }
                None => (to as *mut u8).copy_from_nonoverlapping(range.start as _, range.len()),
            }
        }
    }
    stream.map_or(Ok(()), finish)?;
    for (one, to) in starts {
        let backing = Some((Arc::clone(&block.segment), Claim::Block(Arc::clone(&block))));
        let view = View::create((place, to..to + one.range.len(), backing), Arc::clone(&lease));
        let old = pin::unless_pinned(one.storage, one.fields, || one.fields.adopt(view));
        let old = old.ok_or_else(|| refusal(SHARED))?;
        if one.is_aliased {
            lease.keep_owner(to, || Box::new(old))?;
        }
    }
    Ok(size)
}
