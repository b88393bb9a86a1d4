//! One writer's frames, as a reader takes them.

use std::collections::VecDeque;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::{Arc, Weak};

use super::cached::CachedFrame;
use super::connection::{ReaderSetup, WriterConnection, duplicate};
use super::errands::Errands;
use super::{Completion, Frame, ReaderOptions};
use crate::channel::names::WriterId;
use crate::cuda::{Gpu, Place, Stream};
use crate::lease::{Hold, OwnerConnection, PeerFence, Tally, reaper};
use crate::memory::Part;
use crate::os::{Deadline, prefetch, shortage, step};
use crate::peer::{RequestSocket, bad_answer};
use crate::protocol::{MAX_BODY, Progress};
use crate::share::{Description, Inquiry, Opening};
use crate::tensor::Receiver;
use crate::wire::{EntryId, Fence, Few, Label, Manifest, Mode, Name, Notes, PeerId, SegmentId};
use crate::{Error, Kind, Result};

/// Enough for the slots of a usual depth. A search through more would cost what it saves.
const MAX_CACHED: usize = 16;

/// How a subscription stands.
#[derive(Clone, Copy, PartialEq)]
pub enum Readiness {
    /// `take` has a frame to give.
    Ready,
    Empty,
    /// A frame is there, and waits for GPU work: the writer's on it, or ours on earlier ones. Or it
    /// waits for an errand, or frames were lost just now and another look tells what is left.
    Busy,
    /// The caller holds as many frames as it may: that many, and whether another is there.
    Full(usize, bool),
    Closed,
    Died,
}

/// Which of a reader and its writer was there first.
#[derive(Clone, Copy, PartialEq)]
pub enum Arrival {
    /// The writer. Its earlier frames were never this reader's.
    Late,
    /// The reader. Each frame that it does not get counts as dropped.
    Waiting,
}

/// A frame that is held, and has not been given out.
struct Candidate {
    seq: u64,
    hold: Arc<Hold>,
    manifest: Manifest,
    label: Label,
    notes: Notes,
    /// It is like a plain frame that was taken before.
    is_cached: bool,
}

impl Candidate {
    fn progress(&self) -> Progress {
        self.hold.owner.fences.progress_of_all(self.manifest.devices.iter().filter_map(|d| d.fence))
    }

    /// Whether the streams that it would be opened on cannot wait for its fences.
    fn needs_host_wait(&self, device: Option<Place>) -> bool {
        let user = |uuid| device.map_or_else(|| Gpu::by_uuid(uuid).ok(), Place::gpu);
        let fenced = self.manifest.devices.iter().filter(|listed| listed.fence.is_some());
        fenced.filter_map(|listed| user(&listed.uuid)).any(|gpu| !gpu.reaches_fences())
    }
}

pub struct Subscription {
    pub name: Arc<Name>,
    /// It counts the earlier writers of its name.
    pub epoch: u64,
    options: ReaderOptions,
    owner: Arc<OwnerConnection>,
    connection: Arc<WriterConnection>,
    /// No earlier frame will be given out.
    next: u64,
    /// The frame after the last one that was.
    expected: u64,
    candidate: Option<Candidate>,
    /// The next frame, once this reader has enqueued a copy of it that it must wait for.
    copied: Option<Frame>,
    /// The latest plain frames that were new, the oldest first.
    cached: VecDeque<CachedFrame>,
    tally: Tally,
    /// Those that the last frame was opened on.
    streams: Few<Stream>,
    /// A frame was lost to the writer's end, or to a fault of its GPU work.
    failed: bool,
    /// It was the former.
    is_out_of_reach: bool,
    /// Descriptors that the writer has not sent, and the fences of owners that we have not met.
    parts: Errands<SegmentId, Vec<Part>>,
    earlier: Errands<PeerId, PeerFence>,
}

impl Subscription {
    /// `None` if that writer has closed or died. With no deadline, it waits for a stopped writer
    /// until the reader is closed.
    pub fn join(
        (name, (process, channel)): &(Name, WriterId),
        arrival: Arrival,
        setup: &ReaderSetup,
        deadline: Option<Deadline>,
    ) -> Result<Option<Self>> {
        let (patience, deadline) =
            (deadline.unwrap_or(Deadline::FOREVER), deadline.unwrap_or(Deadline::NOW));
        let join = || {
            let requests = RequestSocket::to(*process, deadline)?;
            requests.ping(patience, || !setup.is_closed())?;
            let owner = OwnerConnection::to(*process, deadline)?;
            Ok((owner, WriterConnection::join((requests, *channel), setup, deadline)?))
        };
        let (owner, connection, next) = match shortage::retrying(join) {
            Ok((owner, Some((connection, first)))) => (owner, connection, first),
            Err(error) if error.kind != Kind::NotFound => {
                return Err(error.and(format_args!("It is the writer of {name}.")));
            }
            _ => return Ok(None),
        };
        Ok(Some(Self {
            name: Arc::new(name.clone()),
            epoch: 0,
            options: setup.options,
            owner,
            connection,
            next,
            expected: if arrival == Arrival::Late { next } else { 0 },
            candidate: None,
            copied: None,
            cached: VecDeque::new(),
            tally: Tally::default(),
            streams: Few::new(),
            failed: false,
            is_out_of_reach: false,
            parts: Errands::default(),
            earlier: Errands::default(),
        }))
    }

    pub fn connection(&self) -> Weak<WriterConnection> {
        Arc::downgrade(&self.connection)
    }

    /// What became of a writer for which `look` says `Died`.
    pub fn obituary(&self) -> Error {
        let name = &self.name;
        match self.connection.failure.get() {
            Some(why) if self.was_cut_short() => error!(
                PeerDied,
                "the writer of {name} failed with {why:?}, and ended before this reader could get \
                 all of its frames."
            ),
            Some(why) => error!(PeerDied, "the writer of {name} failed with {why:?}."),
            None if self.was_cut_short() => error!(
                PeerDied,
                "the writer of {name} closed, and ended before this reader could get all of its \
                 frames. This reader was stopped for too long, or out of file descriptors."
            ),
            None => error!(
                PeerDied,
                "the writer of {name} died, or its GPU work faulted. Its last frame may be \
                 incomplete, which frame.wait() tells."
            ),
        }
    }

    /// Whether the writer ended in good order, and yet a frame could not be had.
    pub fn was_cut_short(&self) -> bool {
        let connection = &self.connection;
        self.is_out_of_reach
            && (connection.page.ring().head().closed || connection.failure.get().is_some())
    }

    /// Until then a peer that runs may be about to give what the next frame lacks.
    pub fn fair_until(&self) -> u64 {
        self.parts.fair_until().max(self.earlier.fair_until())
    }

    fn is_waiting(&self) -> bool {
        self.parts.is_waiting() || self.earlier.is_waiting()
    }

    pub fn has_frames(&self) -> bool {
        self.candidate.is_some() || self.next < self.connection.page.ring().head().sent
    }

    pub fn has_ended(&self) -> bool {
        self.failed || self.connection.has_hung_up() || self.connection.page.ring().head().closed
    }

    /// Whether it has neither a frame nor a loss left to tell of.
    pub fn is_spent(&self) -> bool {
        self.has_ended() && !self.has_frames() && !self.was_cut_short()
    }

    /// Ends the leases of released frames whose streams have passed.
    pub fn reap(&self) {
        if self.tally.used() > self.tally.held() {
            reaper::reap_now(&self.streams);
        }
    }

    /// Lets go of a frame that was not given out, unless the next call must go on waiting for it.
    pub fn rest(&mut self) {
        if !self.options.finishes() {
            self.candidate = None;
        }
        // The next call may come on another stream.
        let views = self.copied.iter().flat_map(|frame| &frame.data.views);
        views.for_each(|view| view.lease.forget_streams());
    }

    pub fn look(&mut self) -> Result<Readiness> {
        if let Some(frame) = &self.copied {
            let is_copied = frame.completion.is_copied()?;
            return Ok(if is_copied { Readiness::Ready } else { Readiness::Busy });
        }
        // The end is read first: no frame follows it.
        let (ended, depth) = (self.has_ended(), self.connection.page.depth());
        let has_frame = self.has_frames();
        if ended && !has_frame {
            let closed = self.connection.page.ring().head().closed && !self.failed;
            return Ok(if closed { Readiness::Closed } else { Readiness::Died });
        } else if self.tally.held() >= depth {
            return Ok(Readiness::Full(depth, has_frame));
        } else if !has_frame {
            return Ok(Readiness::Empty);
        } else if self.is_waiting() {
            return Ok(Readiness::Busy);
        }
        if self.tally.used() >= depth {
            self.reap();
            if self.tally.used() >= depth {
                return Ok(Readiness::Busy);
            }
        }
        for _ in 0..depth {
            self.choose()?;
            let Some(candidate) = &self.candidate else { break };
            self.options.host_wait |= candidate.needs_host_wait(self.options.device);
            match candidate.progress() {
                Progress::Pending if self.options.finishes() => break,
                Progress::Failed => self.lose(candidate.seq),
                _ => return Ok(Readiness::Ready),
            }
        }
        Ok(Readiness::Busy)
    }

    /// Makes the right frame the candidate, if there is one.
    fn choose(&mut self) -> Result<()> {
        let (ring, newest) = (self.connection.page.ring(), self.options.mode == Mode::Latest);
        if let Some(candidate) = &self.candidate {
            let sent = ring.head().sent;
            let (oldest, wanted) = (ring.oldest(sent), ring.wanted(sent, newest));
            if candidate.seq >= wanted {
                return Ok(());
            }
            if self.options.finishes() {
                // A writer may always be ahead of its GPU, so give way only to a finished frame.
                if candidate.progress() != Progress::Pending {
                    let finished = |seq| {
                        let better = self.hold(ring.entry(seq)?, seq)?.ok()?;
                        (better.progress() == Progress::Finished).then_some(better)
                    };
                    if let Some(better) =
                        (oldest.max(candidate.seq + 1)..=wanted).rev().find_map(finished)
                    {
                        (self.next, self.candidate) = (better.seq, Some(better));
                    }
                }
                return Ok(());
            }
        }
        let mut next = self.next;
        let found = ring.find(&mut next, newest, |entry| self.hold(entry, 0));
        (self.next, self.candidate) = (next, None);
        match found {
            Some(Ok(candidate)) => self.candidate = Some(Candidate { seq: next, ..candidate }),
            Some(Err(error)) => self.refuse(next, error)?,
            None => self.pass(next),
        }
        Ok(())
    }

    fn raise(&self, entry: u64) -> Result<Hold> {
        let (owner, index, generation) = (self.owner.id, (entry >> 32) as u32, entry as u32);
        Hold::raise(Arc::clone(&self.owner), EntryId { owner, index, generation })
    }

    /// Whether `look` would say `Empty`. It is all that a spinning reader does between frames.
    pub fn is_empty(&self) -> bool {
        let ring = self.connection.page.ring();
        // So that the next cell comes along with the head, and not after it.
        std::hint::black_box(ring.entry(self.next));
        let has_room = self.copied.is_none() && self.tally.held() < ring.cells.len();
        has_room && !self.has_ended() && !self.has_frames()
    }

    /// Takes and consumes the next frame, if that is like a plain one that was taken before.
    /// Anything else, an error too, is left for `look` and `take`.
    #[inline]
    pub fn take_cached(&mut self, receiver: &dyn Receiver) -> Option<Box<Frame>> {
        let ring = self.connection.page.ring();
        let (sent, is_begun) =
            (ring.head().sent, self.candidate.is_some() || self.copied.is_some());
        let has_room = self.tally.used() < ring.cells.len();
        if self.cached.is_empty() || is_begun || self.next >= sent || !has_room {
            return None;
        }
        prefetch::to_write(self.connection.seat());
        let seq = if self.options.mode == Mode::Latest { sent - 1 } else { self.next };
        let (hold, mut buffer) = (self.raise(ring.entry(seq)?).ok()?, [0; MAX_BODY]);
        let body = hold.copy_frame(&mut buffer).ok()??;
        step("copy and check the entry");
        let (cached, (fence, label)) = self.cached.iter().find_map(|k| Some((k, k.read(body)?)))?;
        let Label { timestamp_ns, meta } = Label::decode(label)?;
        step("match the manifest, and read the label");
        let data = cached.open((hold, fence), self.options.finishes(), &self.tally, receiver)?;
        let (lease, dropped) = (&data.views[0].lease, seq - self.expected);
        if cached.place.gpu().is_some() {
            self.streams = lease.streams().into_iter().collect();
        }
        self.consume(seq);
        step("move the cursor");
        let (source, fences, copies) = (Arc::clone(&self.name), lease.kept.fences.clone(), vec![]);
        let completion = Completion { source, fences, copies };
        let epoch = self.epoch;
        Some(Box::new(Frame { data, meta, seq, timestamp_ns, dropped, epoch, completion }))
    }

    fn remember(&mut self, cached: CachedFrame) {
        self.cached.drain(..self.cached.len().saturating_sub(MAX_CACHED - 1));
        self.cached.push_back(cached);
    }

    /// `None` if the entry has been closed.
    fn hold(&self, entry: u64, seq: u64) -> Option<Result<Candidate>> {
        let attempt = || {
            let hold = self.raise(entry)?;
            let mut buffer = [0; MAX_BODY];
            let Some(body) = hold.copy_frame(&mut buffer)? else { return Ok(None) };
            let is_cached = self.cached.iter().any(|cached| cached.read(body).is_some());
            let Description { manifest, label, notes, segment } =
                Description::read(body, &|id| self.fetch(id))?;
            segment.inspect(|segment| self.connection.keep_mapped(segment));
            let label = label.ok_or_else(bad_answer)?;
            Ok(Some(Candidate { seq, hold: Arc::new(hold), manifest, label, notes, is_cached }))
        };
        attempt().transpose()
    }

    fn fetch(&self, id: SegmentId) -> Result<Vec<Part>> {
        let sent = (id.owner == self.owner.id).then(|| self.connection.part(id.serial));
        if let Some(part) = sent.transpose()?.flatten() {
            return Ok(vec![part]);
        }
        let owner = Arc::clone(&self.owner);
        let errand = move || shortage::retrying(|| owner.fetch_parts(id, Deadline::FOREVER));
        self.parts.ask(id, errand, |parts| parts.iter().map(duplicate).collect())
    }

    fn inherit(&self, (owner, fence): (PeerId, Fence)) -> Result<PeerFence> {
        if let Some(known) = OwnerConnection::known(owner) {
            return Ok(PeerFence::new(&known, fence));
        }
        let writer = Arc::clone(&self.owner);
        let errand = move || PeerFence::inherit(&writer, (owner, fence), Deadline::FOREVER);
        let mut found = self.earlier.ask(owner, errand, |found| Ok(found.clone()))?;
        found.fence = fence;
        Ok(found)
    }

    /// Opens the frame that `look` found, without consuming it. `None` calls for another look.
    pub fn take(&mut self, receiver: &dyn Receiver) -> Result<Option<Frame>> {
        if let Some(frame) = &self.copied {
            for view in &frame.data.views {
                let Some(gpu) = view.place.gpu() else { continue };
                view.lease.use_on(receiver.stream(gpu)?);
            }
            return Ok(Some(frame.again()));
        }
        let Candidate { seq, hold, mut manifest, label, notes, is_cached } =
            self.candidate.take().expect("it is ready");
        let stays = |cached: &CachedFrame| self.options.device.is_none_or(|to| to == cached.place);
        let cached =
            (!is_cached).then(|| CachedFrame::new(&manifest, &hold)).flatten().filter(stays);
        manifest.inherited.retain(|&mut (owner, fence)| !self.connection.has_passed(owner, fence));
        let opening = Opening::check((manifest, &notes), self.options.device, receiver);
        let opening = opening.map_err(|error| match error.kind {
            Kind::Resource => error,
            _ => self.skip(seq, error),
        })?;
        let (fetch, inherit) = (&|id| self.fetch(id), &|earlier| self.inherit(earlier));
        let requests = Inquiry { fetch, inherit, deadline: Deadline::NOW };
        let (data, lease) = match opening.finish(&hold, requests, self.tally.clone()) {
            Ok(opened) => opened,
            Err(error) => return self.refuse(seq, error).map(|()| None),
        };
        lease.kept.segments.iter().for_each(|segment| self.connection.keep_mapped(segment));
        cached.into_iter().for_each(|cached| self.remember(cached));
        self.streams = lease.streams().into_iter().collect();
        let (fences, copies) = (lease.kept.fences.clone(), lease.copies.clone());
        let completion = Completion { source: Arc::clone(&self.name), fences, copies };
        let (Label { timestamp_ns, meta }, dropped) = (label, seq - self.expected);
        let frame = Frame { data, meta, seq, timestamp_ns, dropped, epoch: self.epoch, completion };
        if self.options.finishes() && !lease.copies.is_empty() {
            self.copied = Some(frame);
            return Ok(None);
        }
        Ok(Some(frame))
    }

    pub fn consume(&mut self, seq: u64) {
        self.expected = seq + 1;
        let received = &self.connection.seat().received;
        received.store(received.load(Relaxed).wrapping_add(1), Relaxed);
        self.pass(seq + 1);
    }

    fn pass(&mut self, next: u64) {
        (self.next, self.copied) = (next, None);
        self.parts.rest();
        self.earlier.rest();
        self.connection.seat().advance(next);
        if self.options.mode == Mode::All {
            self.connection.page.bell().ring(|| ());
        }
        self.connection.leave_if_drained();
    }

    fn lose(&mut self, seq: u64) {
        (self.candidate, self.failed) = (None, true);
        self.pass(seq + 1);
    }

    fn skip(&mut self, seq: u64, error: Error) -> Error {
        self.pass(seq + 1);
        error.and(format_args!("Frame {seq} of {} is skipped.", self.name))
    }

    /// Decides what an error means for a frame. One that another try may open is kept.
    fn refuse(&mut self, seq: u64, error: Error) -> Result<()> {
        match error.kind {
            Kind::NotFound => {
                self.is_out_of_reach = true;
                self.lose(seq);
            }
            // An errand is under way.
            Kind::Timeout => {}
            // The death may be that of an earlier writer, whose frame this one passed on.
            Kind::PeerDied => self.pass(seq + 1),
            Kind::Protocol => return Err(self.skip(seq, error)),
            Kind::NotShareable => {
                return Err(
                    error.and("Or give the Writer device=\"cpu\", and this Reader a device.")
                );
            }
            _ => return Err(error),
        }
        Ok(())
    }
}
