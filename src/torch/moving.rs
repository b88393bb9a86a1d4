//! Moves storages into our own memory: `share_memory_`.
//!
//! A storage keeps its identity and gets another pointer, so every tensor over it follows. That
//! needs no shim. Storages go in batches of one block each, which bounds both the descriptors and
//! the extra memory. A batch is copied and waited for before its pointers change. So an error
//! leaves each storage whole, and no stream can find the new bytes unwritten.
//!
//! Another thread may give a storage other bytes meanwhile. A pin keeps the old ones for the copy,
//! and such a storage is refused.
#![allow(unsafe_code)]

use std::collections::{BTreeMap, BTreeSet};
use std::ops::Range;
use std::sync::Arc;
use std::thread::{self, ThreadId};
use std::time::Duration;

use super::data_ptr::StorageFields;
use super::{Pin, allocator, deleter, file_at, pin};
use crate::Result;
use crate::cuda::{self, Place, Stream};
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

const LENT_TO_NUMPY: &str = "share_memory_ is moving a CPU storage that a NumPy array may be \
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
struct StorageMove {
    storage: usize,
    fields: &'static StorageFields,
    place: Place,
    range: Range<usize>,
    /// The context and the real deleter that it had when it was checked.
    owner: (usize, usize),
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
const CHANGED: &str = "another thread has resized or shared it during the call. Finish that first, \
    or move it before you put it in a queue.";

/// Whether writes to that mapping stay in this process.
fn is_private(address: usize) -> bool {
    let is_it = |line: &str| {
        let (span, rest) = line.split_once(' ')?;
        let (start, end) = span.split_once('-')?;
        let [start, end] = [start, end].map(|number| usize::from_str_radix(number, 16).ok());
        (start?..end?).contains(&address).then(|| rest.get(3..4) == Some("p"))
    };
    let maps = std::fs::read("/proc/self/maps").unwrap_or_default();
    String::from_utf8_lossy(&maps).lines().find_map(is_it) == Some(true)
}

/// Each storage, with the references to it that the caller knows of.
fn storages(tensors: &[Movable]) -> impl Iterator<Item = (&Movable, usize)> {
    let mut users: BTreeMap<usize, (&Movable, BTreeSet<usize>)> = BTreeMap::new();
    for one in tensors {
        users.entry(one.storage).or_insert((one, BTreeSet::new())).1.insert(one.tensor);
    }
    users.into_values().map(|(one, tensors)| (one, tensors.len() + 1))
}

/// `Tensor.numpy` forbids resizing, and gives its array a tensor of its own.
///
/// # Safety
/// The storage is live.
unsafe fn is_aliased(&Movable { storage, place, ref range, .. }: &Movable, known: usize) -> bool {
    // SAFETY: the caller's promise.
    let (fields, references) = unsafe {
        (StorageFields::of(storage, range.start, range.len()), StorageFields::references(storage))
    };
    place == Place::Host && references > known && fields.is_some_and(|of| !of.is_resizable())
}

/// The storages that would keep their old bytes, unless the caller can name their other tensors.
///
/// # Safety
/// As for [`share_memory`].
pub unsafe fn with_strangers(tensors: &[Movable]) -> impl Iterator<Item = &Movable> {
    let must_move = |one: &Movable| matches!(is_ours(one.place, &one.range), Ok(false));
    // SAFETY: the caller's promise.
    let aliased = storages(tensors).filter(|&(one, known)| unsafe { is_aliased(one, known) });
    aliased.map(|(one, _)| one).filter(move |one| must_move(one))
}

fn refusal(why: &str) -> crate::Error {
    error!(NotShareable, "share_memory_ cannot move a storage of this value: {why}")
}

impl StorageMove {
    /// `None` where it is in place. `references` counts those that the caller knows of.
    ///
    /// # Safety
    /// The storage outlives the result.
    unsafe fn of(one: &Movable, references: usize) -> Result<Option<Self>> {
        let &Movable { storage, place, ref range, .. } = one;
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
        let owner @ (context, free) = (pointer.context(), pin::real_deleter(pointer));
        // SAFETY: the caller's promise.
        if let Some(handle) = unsafe { deleter::handle(free, context) } {
            handle.get("tensor")?;
            return Err(refusal("it wraps a pointer that is not torch's. Wrap it with copy=True."));
        }
        // Torch's plain allocators need no context but the address.
        let is_special = context != range.start && context != 0;
        let is_of_cuda = || file_at(free).is_some_and(|file| file.ends_with("libtorch_cuda.so"));
        let why = match place {
            _ if fields.is_received() => Some(OPENED),
            Place::Host if cuda::is_pinned(range.start) || is_special && is_of_cuda() => Some(
                "it is pinned, which it would no longer be, and a copy on its way there would be \
                 lost. Move a clone.",
            ),
            _ if !is_special => None,
            Place::Gpu(_) => (is_resizable && !allocator::is_pluggable()).then_some(
                "torch's own sharing has sent it, and its readers would keep the old bytes. Move \
                 a clone.",
            ),
            Place::Host => (pointer.is_mapped_file() && !is_private(range.start)).then_some(
                "it is in torch's shared memory or a shared file, where others would keep the old \
                 bytes. Move a clone.",
            ),
        };
        // SAFETY: the caller's promise.
        let is_aliased = unsafe { is_aliased(one, references) };
        let this = Self { storage, fields, place, range: range.clone(), owner, is_aliased };
        why.map_or(Ok(Some(this)), |why| Err(refusal(why)))
    }

    fn is_unchanged(&self) -> bool {
        let pointer = &self.fields.pointer;
        self.fields.describe(self.range.start, self.range.len())
            && (pointer.context(), pin::real_deleter(pointer)) == self.owner
    }

    fn pin(&self) -> Result<Option<Pin>> {
        // SAFETY: the storage outlives `self`, and so the batch that has the pin.
        unsafe { Pin::new(self.storage, &self.range, self.place != Place::Host) }
    }

    fn room(&self) -> usize {
        self.range.len().next_multiple_of(ALIGNMENT)
    }
}

/// Moves each storage that is not ours, or refuses before it has moved any. It warns before
/// that too, so a warning that is an error changes nothing.
///
/// # Safety
/// The caller holds one reference to each storage, besides those of the tensors.
pub unsafe fn share_memory<E: From<crate::Error>>(
    tensors: &[Movable],
    streams: PickStream,
    warn: impl Fn(&str) -> Result<(), E>,
) -> Result<(), E> {
    let (_turn, _tidy) = (MovingTurn::take()?, reaper::tidy_guard()?);
    // SAFETY: the caller's promise.
    let found = storages(tensors).map(|(one, known)| unsafe { StorageMove::of(one, known) });
    let mut moves: Vec<_> = found.filter_map(Result::transpose).collect::<Result<_>>()?;
    // By address, so that torch's segments fall empty one after another.
    moves.sort_by_key(|one| (one.place.ordinal(), one.range.start));
    if !moves.is_sorted_by(|a, b| a.place != b.place || a.range.end <= b.range.start) {
        Err(refusal("it overlaps another, and the two would come apart. Use views of one."))?;
    }
    let stream = |of: &[StorageMove]| of[0].place.gpu().map(streams).transpose();
    let places = moves.chunk_by(|a, b| a.place == b.place);
    let places: Vec<_> = places.map(|of| Ok((stream(of)?, of))).collect::<Result<_>>()?;
    let streams: Vec<_> = places.iter().filter_map(|(stream, _)| *stream).collect();
    streams.iter().try_for_each(|stream| stream.refuse_capture())?;
    refuse_pinned(&moves, &streams)?;
    let warnings = [
        (!streams.is_empty() && !pin::keeps_record_stream()?).then_some(NO_RECORD_STREAM),
        moves.iter().any(|one| one.is_aliased).then_some(LENT_TO_NUMPY),
    ];
    warnings.into_iter().flatten().try_for_each(warn)?;
    Ok(places.into_iter().try_for_each(|(stream, moves)| move_all(moves, stream))?)
}

/// A copy in flight pins its source too, as does a token that has only just ended.
fn refuse_pinned(moves: &[StorageMove], streams: &[Stream]) -> Result<()> {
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
fn move_all(mut moves: &[StorageMove], stream: Option<Stream>) -> Result<()> {
    let limit = SMALLEST_BATCH.max(moves.iter().map(StorageMove::room).sum::<usize>() / BATCHES);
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
fn move_batch(batch: &[StorageMove], stream: Option<Stream>) -> Result<usize> {
    let (place, size) = (batch[0].place, batch.iter().map(StorageMove::room).sum());
    let block = allocate(place, size)?;
    let kept = || Kept { blocks: [Arc::clone(&block)].into(), ..Kept::default() };
    let lease = Arc::new(Lease::new(kept()));
    // The old bytes needed no `record_stream` where they were allocated, as a rule by default.
    stream.iter().flat_map(|&s| [s, Stream::legacy(s.gpu)]).for_each(|stream| lease.use_on(stream));
    let starts = batch.iter().scan(block.address(), |next, one| {
        Some((one, std::mem::replace(next, *next + one.room())))
    });
    let pins: Vec<_> = batch.iter().map(StorageMove::pin).collect::<Result<_>>()?;
    let check = || {
        batch.iter().all(StorageMove::is_unchanged).then_some(()).ok_or_else(|| refusal(CHANGED))
    };
    check()?;
    for (StorageMove { range, .. }, to) in starts.clone() {
        // SAFETY: the lease keeps the block until the stream has passed, and the pin keeps the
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
    // While the old bytes are pinned, no new ones can have their address.
    check()?;
    drop(pins);
    for (one, to) in starts {
        let backing = Some((Arc::clone(&block.segment), Claim::Block(Arc::clone(&block))));
        // Old CPU bytes that are kept go with their own storage, and not with the batch.
        let lease = if one.is_aliased { Arc::new(Lease::new(kept())) } else { Arc::clone(&lease) };
        let view = View::create((place, to..to + one.range.len(), backing), Arc::clone(&lease));
        let adopt = || one.is_unchanged().then(|| one.fields.adopt(view.clone()));
        let old = pin::unless_pinned(one.storage, one.fields, adopt);
        let old = old.ok_or_else(|| refusal(SHARED))?.ok_or_else(|| refusal(CHANGED))?;
        if one.is_aliased {
            lease.keep_owner(to, || Box::new(old))?;
        }
    }
    Ok(size)
}
