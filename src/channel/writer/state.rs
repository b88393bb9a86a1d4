//! A channel as its writer keeps it: the frames in the ring, the slots and the readers.

use std::collections::VecDeque;
use std::os::fd::AsFd;
use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;

use smallvec::SmallVec;

use super::pace::Pace;
use super::slots::SlotSet;
use super::subscriber::{SentSlots, Subscriber};
use crate::channel::pages::{ReaderBell, RingPage, SEATS};
use crate::channel::upstream::Upstream;
use crate::cuda::Place;
use crate::lease::{PeerFence, reaper};
use crate::memory::PoolBlock;
use crate::os::{Fd, Mutex, Socket, debug, now, shortage, step};
use crate::owner::Owner;
use crate::peer::{ChannelHandler, JoinRequest, Service, Watched, reply};
use crate::protocol::Progress;
use crate::share::describe;
use crate::tensor::{BlockRequest, allocate, allocate_among};
use crate::wire::{ChannelReport, EntryId, Mode, Name, Reply};
use crate::{Error, Result};

/// A ring of this depth puts several slots in a segment. A shallower one reserves none ahead.
const DEEP: usize = 8;

#[derive(Default)]
struct Guarded {
    sent: u64,
    pace: Pace,
    /// Frames that have room in the ring and are being filled, and how many of those are loans.
    reserved: u64,
    loans: usize,
    closed: bool,
    /// The entries that are open, the latest frame's last.
    frames: VecDeque<EntryId>,
    /// Frames whose GPU work has not been seen to finish, in order.
    unfinished: VecDeque<(u64, EntryId)>,
    /// Closed entries that a reader may still hold.
    leaving: SmallVec<[EntryId; 8]>,
    subscribers: Vec<Subscriber>,
    /// Once closed: the seats of the readers of all frames who could not be sent every slot.
    dependants: Vec<usize>,
    slots: SlotSet,
    staging: SlotSet,
    upstream: Upstream<Arc<Fd>>,
}

/// Why there is no room for a frame.
#[derive(Clone, Copy, PartialEq)]
pub enum Obstacle {
    Gpu,
    Reader,
    Threads,
}

pub struct WriterState {
    pub name: Arc<Name>,
    pub device: Option<Place>,
    pub page: RingPage,
    file: Fd,
    owner: &'static Owner,
    state: Mutex<Guarded>,
}

impl WriterState {
    pub fn new(name: Name, depth: u32, device: Option<Place>) -> Result<Self> {
        let (owner, (page, file)) = (Owner::get()?, RingPage::create(depth)?);
        Ok(Self { name: Arc::new(name), device, page, file, owner, state: Mutex::default() })
    }

    fn closed(&self) -> Error {
        error!(Closed, "the writer of {} is closed. Make a new Writer to send more.", self.name)
    }

    pub fn readers(&self) -> Result<usize> {
        let state = self.state.lock();
        if state.closed { Err(self.closed()) } else { Ok(state.subscribers.len()) }
    }

    /// Frees the frames that no one needs, and what finished copies read from. Returns whether
    /// every frame is finished.
    pub fn tidy(&self) -> bool {
        let mut state = self.state.lock();
        let (mut leaving, mut finished) =
            (std::mem::take(&mut state.leaving), SmallVec::<[_; 8]>::new());
        while let Some(&(_, entry)) = state.unfinished.front()
            && !self.owner.standing(entry).is_ok_and(|now| now.progress == Progress::Pending)
        {
            finished.extend(state.unfinished.pop_front());
        }
        let all_finished = state.unfinished.is_empty();
        drop(state);
        finished.into_iter().for_each(|(_, entry)| _ = self.owner.release(entry));
        leaving.retain(|entry| !self.owner.release(*entry));
        if !leaving.is_empty() {
            self.state.lock().leaving.extend(leaving);
        }
        self.owner.sweep_a_little();
        all_finished
    }

    /// Takes room for one frame, which `publish` or `cancel` gives back. There is room once the
    /// frame that it will push out is finished, and every reader of all frames is past that one.
    pub fn reserve(&self, is_loan: bool) -> Result<Result<(), Obstacle>> {
        self.tidy();
        let (mut state, depth) = (self.state.lock(), self.page.depth());
        if state.closed {
            return Err(self.closed());
        }
        if state.loans == depth {
            bail!(
                TooManyHeld,
                "the writer of {} has {depth} loans open, which is its depth. End one first, or \
                 give the Writer a higher depth.",
                self.name
            );
        }
        if let Some(last) = (state.sent + state.reserved).checked_sub(depth as u64) {
            let behind = |reader: &Subscriber| {
                reader.mode == Mode::All && self.page.seat(reader.seat).cursor() <= last
            };
            if last >= state.sent {
                return Ok(Err(Obstacle::Threads));
            } else if state.subscribers.iter().any(behind) {
                return Ok(Err(Obstacle::Reader));
            } else if state.unfinished.front().is_some_and(|&(seq, _)| seq <= last) {
                return Ok(Err(Obstacle::Gpu));
            }
        }
        state.reserved += 1;
        state.loans += usize::from(is_loan);
        Ok(Ok(()))
    }

    pub fn cancel(&self, is_loan: bool) {
        let mut state = self.state.lock();
        state.reserved -= 1;
        state.loans -= usize::from(is_loan);
        self.page.bell().ring(|| ());
    }

    /// Puts an entry into the ring, and returns its frame's number.
    pub fn publish(&self, entry: EntryId, is_loan: bool) -> Result<u64> {
        let state = &mut *self.state.lock();
        let others_may_wait = state.reserved == self.page.depth() as u64;
        state.reserved -= 1;
        state.loans -= usize::from(is_loan);
        if state.closed {
            self.owner.close(entry);
            return Err(self.closed());
        }
        let seq = state.sent;
        state.subscribers.iter_mut().for_each(|s| s.tell(&state.slots, &self.page, false));
        step("lock the ring");
        self.page.ring().publish(seq, u64::from(entry.index) << 32 | u64::from(entry.generation));
        state.subscribers.iter().for_each(|reader| reader.bell.ring());
        state.sent += 1;
        state.pace.note(now(), seq);
        state.frames.push_back(entry);
        state.unfinished.push_back((seq, entry));
        self.close_frames(state, self.page.depth());
        if others_may_wait {
            self.page.bell().ring(|| ());
        }
        Ok(seq)
    }

    fn close_frames(&self, state: &mut Guarded, keep: usize) {
        for entry in state.frames.drain(..state.frames.len().saturating_sub(keep)) {
            self.owner.close(entry);
            state.leaving.push(entry);
        }
    }

    /// Tells the readers that no frame will follow, and of a failure that is the cause.
    pub fn close(&self, failure: Option<&str>) {
        let state = &mut *self.state.lock();
        if std::mem::replace(&mut state.closed, true) {
            return;
        }
        // The rations go first to those who must get every frame.
        state.subscribers.sort_by_key(|reader| reader.mode != Mode::All);
        let has_frames =
            |reader: &&mut Subscriber| self.page.seat(reader.seat).cursor() < state.sent;
        let draining = state.subscribers.iter_mut().filter(has_frames);
        draining.for_each(|reader| reader.tell(&state.slots, &self.page, true));
        match failure {
            Some(why) => state.subscribers.iter().for_each(|reader| reader.tell_failure(why)),
            None => self.page.ring().close(state.sent),
        }
        state.subscribers.iter().for_each(|reader| reader.bell.ring());
        // A slot with no descriptor can be mapped only while this process lives.
        let outlast = state.slots.segments().values().all(|segment| !segment.parts.is_empty());
        let lacks = |reader: &&Subscriber| {
            reader.mode == Mode::All && !(outlast && reader.has_slots(&state.slots))
        };
        state.dependants =
            state.subscribers.iter().filter(lacks).map(|reader| reader.seat).collect();
        (state.slots, state.staging) = Default::default();
        self.wind_down(state);
        self.page.bell().ring(|| ());
    }

    /// Whether a reader of all frames has some left that it cannot get without this process.
    pub fn is_needed(&self) -> bool {
        let state = self.state.lock();
        let has_frames = |seat| self.page.seat(seat).cursor() < state.sent;
        state.subscribers.iter().any(|s| state.dependants.contains(&s.seat) && has_frames(s.seat))
    }

    /// Gives up the slots that hold no frame.
    pub fn drop_free_slots(&self) {
        self.tidy();
        let state = &mut *self.state.lock();
        state.slots.drop_free();
        state.staging.drop_free();
        state.subscribers.iter_mut().for_each(|s| s.tell(&state.slots, &self.page, false));
    }

    /// Once closed, it keeps only the readers that have frames left to read, and only those frames.
    fn wind_down(&self, state: &mut Guarded) {
        let left = |reader: &Subscriber| {
            state.sent.saturating_sub(self.page.seat(reader.seat).cursor()) as usize
        };
        state.subscribers.retain(|reader| left(reader) > 0);
        let keep = state.subscribers.iter().map(left).max();
        self.close_frames(state, keep.unwrap_or(0));
    }

    fn dismiss(&self, connection: &ReaderConnection) {
        let state = &mut *self.state.lock();
        state.subscribers.retain(|reader| !std::ptr::addr_eq(&*reader.connection, connection));
        if state.closed {
            self.wind_down(state);
        }
        self.page.bell().ring(|| ());
    }

    fn enrol(
        &self,
        connection: &Arc<ReaderConnection>,
        join: JoinRequest,
    ) -> Result<Option<Reply>> {
        let JoinRequest { number, mode, reader: id, files } = join;
        let mut files = files.into_iter();
        let (Some(bell), Some(poke)) = (files.next(), files.next()) else {
            shortage::relieve_soon();
            bail!(Resource, "the writer is out of file descriptors. Raise its `ulimit -n`.");
        };
        let bell = ReaderBell::open(&bell, Socket::from_peer(poke))?;
        let state = &mut *self.state.lock();
        if state.closed {
            return Ok(Some(Reply::Gone));
        }
        let taken = |seat: &usize| state.subscribers.iter().any(|reader| reader.seat == *seat);
        let Some(seat) = (0..SEATS).find(|seat| !taken(seat)) else {
            bail!(Resource, "the channel has {SEATS} readers, which is the limit.");
        };
        // Frames that are being filled have not waited for this reader.
        let oldest = self.page.ring().oldest(state.sent + state.reserved);
        let first = if mode == Mode::Latest { state.sent.saturating_sub(1) } else { oldest };
        self.page.seat(seat).advance(first);
        self.page.seat(seat).heard.store(0, Relaxed);
        self.page.seat(seat).received.store(0, Relaxed);
        Service::get()?.watch(connection, true)?;
        let joined = Reply::Joined { depth: self.page.depth() as u32, seat: seat as u32, first };
        if reply(&connection.socket, number, &joined, &[self.file.as_fd()]) {
            let (connection, told) = (Arc::clone(connection) as _, SentSlots::default());
            let mut reader = Subscriber { connection, mode, id, seat, first, bell, told };
            reader.tell(&state.slots, &self.page, false);
            state
                .upstream
                .iter()
                .for_each(|(owner, file)| reader.introduce(*owner, file, &self.page));
            state.subscribers.push(reader);
            self.page.bell().ring(|| ());
        }
        Ok(None)
    }

    /// Tells the readers of the owners whose unfinished values a frame is made of.
    pub fn inherit(&self, PeerFence { owner, page, .. }: &PeerFence) {
        let state = &mut *self.state.lock();
        if state.upstream.add(*owner, Arc::clone(&page.file)) {
            state.subscribers.iter_mut().for_each(|s| s.introduce(*owner, &page.file, &self.page));
        }
    }

    /// A free slot, or else a new one, of which the readers are told.
    pub fn block(&self, request: BlockRequest) -> Result<Arc<PoolBlock>> {
        let BlockRequest { place, size, stream, is_staging } = request;
        let set: fn(&mut Guarded) -> &mut SlotSet =
            if is_staging { |state| &mut state.staging } else { |state| &mut state.slots };
        let take = || set(&mut self.state.lock()).take(place, size);
        let reclaimed = || {
            reaper::reap_now(stream.as_slice());
            self.tidy();
            take()
        };
        if let Some(block) = take().or_else(reclaimed) {
            return Ok(block);
        }
        let roomy = set(&mut self.state.lock()).make_way(place, size);
        // No reader gets a staging segment's descriptor, and pinning it takes time for each byte.
        let depth = self.page.depth();
        let full = if is_staging || depth < DEEP { 0 } else { depth + 1 };
        let count = set(&mut self.state.lock()).batch(roomy, full);
        let wished = (roomy > size || count > 1).then(|| allocate_among(place, roomy, count).ok());
        let block = wished.flatten().map_or_else(|| allocate(place, size), Ok)?;
        let route = describe(&block.segment.route);
        debug!("{} gets a slot of {} bytes by {route}", self.name, block.size());
        let state = &mut *self.state.lock();
        if !state.closed {
            set(state).add(&block);
            state.subscribers.iter_mut().for_each(|s| s.tell(&state.slots, &self.page, false));
        }
        Ok(block)
    }
}

impl ChannelHandler for WriterState {
    fn describe(&self) -> ChannelReport {
        let state = self.state.lock();
        ChannelReport {
            name: self.name.as_str().into(),
            depth: self.page.depth() as u32,
            closed: state.closed,
            sent: state.sent,
            frames_per_second: state.pace.per_second(now()),
            slots: state.slots.memory(),
            readers: state.subscribers.iter().map(|s| s.describe(&self.page, state.sent)).collect(),
        }
    }

    fn admit(self: Arc<Self>, socket: Socket, join: JoinRequest) {
        let connection = Arc::new(ReaderConnection { socket, writer: Arc::clone(&self) });
        let number = join.number;
        let refused = |why: Error| Some(Reply::Refused { why: why.message });
        if let Some(answer) = self.enrol(&connection, join).unwrap_or_else(refused) {
            reply(&connection.socket, number, &answer, &[]);
        }
    }
}

struct ReaderConnection {
    socket: Socket,
    writer: Arc<WriterState>,
}

impl Watched for ReaderConnection {
    fn socket(&self) -> &Socket {
        &self.socket
    }

    /// A reader sends nothing after its request, so this is its end, or it is faulty.
    fn attend(self: Arc<Self>) -> bool {
        self.writer.dismiss(&self);
        false
    }
}
