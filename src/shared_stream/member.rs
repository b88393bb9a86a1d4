//! This process's part in one shared stream.

use std::cell::Cell;
use std::collections::{BTreeMap, VecDeque};
use std::sync::{Arc, Weak};
use std::thread::{self, ThreadId};
use std::time::Duration;

use super::ledger::{Ledger, MAX_UNFINISHED, Unfinished, is_marked, mark_finished};
use super::turns::{Turns, remove_leftovers};
use crate::cuda::{Gpu, Stream};
use crate::lease::{OwnerConnection, PeerFence, reaper};
use crate::os::{Deadline, Global, Mutex, PerProcess, Ticker, exit, shortage};
use crate::owner::{GRACE, Owner};
use crate::peer::{Directory, upkeep};
use crate::protocol::Progress;
use crate::wire::{Fence, Name};
use crate::{Error, Kind, Result};

const TIME_TO_JOIN: Duration = Duration::from_secs(5);
const MARK_INTERVAL: Duration = Duration::from_millis(1);
/// More than the ledger remembers, so that no death is reported twice.
const DEATHS_REMEMBERED: usize = 256;

#[derive(Default)]
struct Memberships {
    members: BTreeMap<Name, Weak<Member>>,
    /// Those with a block that is not marked as finished. They stay members until it is.
    unmarked: BTreeMap<Name, (Arc<Member>, u64, Fence)>,
    /// Leases and allocators remember streams, so those of past members are kept for later ones.
    spare_streams: Vec<Stream>,
    has_left: bool,
}

static PROCESS: Global<Memberships> = Global::new();

/// Marks the blocks that have finished. Returns whether others are left.
fn mark() -> bool {
    let Some(owner) = Owner::existing() else { return false };
    let mut process = PROCESS.lock();
    let over = |_: &Name, (member, block, fence): &mut (Arc<Member>, u64, Fence)| {
        let progress = owner.fences.page.progress(*fence);
        if progress == Progress::Finished {
            let _ = mark_finished(&member.turns(), *block);
        }
        if progress != Progress::Pending {
            member.change_load(|state| state.is_unfinished = false);
        }
        progress != Progress::Pending
    };
    let _dropped_outside_the_lock: Vec<_> = process.unmarked.extract_if(.., over).collect();
    let any_left = !process.unmarked.is_empty();
    drop(process);
    any_left
}

/// Waits for this process's blocks, so that its end is no death in the middle of one.
fn leave_all() {
    let _ = exit::last_chance().until(|| Ok((!mark()).then_some(())));
    let members = members();
    // So that the upkeep does not make their files again.
    PROCESS.lock().has_left = true;
    members.iter().for_each(|member| member.turns().leave());
}

fn members() -> Vec<Arc<Member>> {
    PROCESS.lock().members.values().filter_map(Weak::upgrade).collect()
}

/// The streams of the blocks that this thread is in.
pub fn open_blocks() -> Vec<Stream> {
    members().iter().filter_map(|member| member.with_own_block(|block| block.stream)?).collect()
}

/// Moves the idle members off the files that were removed. Returns whether none is left on one.
fn restore_files() -> bool {
    let stays = |member: &&Arc<Member>| {
        member.turns().is_removed() && member.take_and_settle(Deadline::NOW).is_err()
    };
    let has_left = PROCESS.lock().has_left;
    has_left || members().iter().filter(stays).count() == 0
}

/// The earlier blocks that are still running.
type Earlier = Vec<(u64, PeerFence)>;

struct OpenBlock {
    ledger: Ledger,
    earlier: Earlier,
    stream: Option<Stream>,
    /// How often its thread has entered it.
    depth: usize,
}

struct MemberState {
    /// It changes only during a turn of this process that has no block.
    turns: Arc<Turns>,
    /// No block is left on an earlier file of the stream.
    is_alone: bool,
    /// This process's last block is not marked as finished.
    is_unfinished: bool,
    /// The thread whose turn it is.
    holder: Option<ThreadId>,
    block: Option<OpenBlock>,
    /// Lost blocks that have been reported, or that came before this member.
    told: VecDeque<u64>,
    /// Those that were found since the last report.
    untold: Vec<u64>,
    streams: Vec<Stream>,
}

pub struct Member {
    name: Name,
    state: Mutex<MemberState>,
}

/// Ends the turn on drop.
struct Turn<'a>(&'a Member);

impl Drop for Turn<'_> {
    fn drop(&mut self) {
        self.0.turns().give(|| self.0.change_load(|state| state.holder = None));
    }
}

impl Member {
    pub fn join(name: Name) -> Result<Arc<Self>> {
        static FIRST: PerProcess<()> = PerProcess::new();
        let directory = Directory::get()?;
        FIRST.get_or(|| {
            exit::flush_at_exit(leave_all);
            upkeep::FILES.add(restore_files);
            remove_leftovers(directory);
        });
        if let Some(member) = PROCESS.lock().members.get(&name).and_then(Weak::upgrade) {
            return Ok(member);
        }
        let turns =
            Arc::new(shortage::retrying(|| Turns::join(&name, Deadline::after(TIME_TO_JOIN)))?);
        let (is_alone, is_unfinished, holder, block, told, untold, streams) = Default::default();
        let state =
            MemberState { turns, is_alone, is_unfinished, holder, block, told, untold, streams };
        let member = Arc::new(Self { name: name.clone(), state: Mutex::new(state) });
        member.overlook_earlier_deaths()?;
        let mut process = PROCESS.lock();
        let other = process.members.get(&name).and_then(Weak::upgrade);
        if other.is_none() {
            process.members.retain(|_, member| member.strong_count() > 0);
            process.members.insert(name, Arc::downgrade(&member));
        }
        drop(process);
        Ok(other.unwrap_or(member))
    }

    fn turns(&self) -> Arc<Turns> {
        Arc::clone(&self.state.lock().turns)
    }

    /// Changes who has the turn or what is unfinished, and with them the beacon.
    fn change_load(&self, change: impl FnOnce(&mut MemberState)) {
        let state = &mut *self.state.lock();
        change(state);
        state.turns.set_busy(state.holder.is_some() || state.is_unfinished);
    }

    fn overlook_earlier_deaths(&self) -> Result<()> {
        let turns = self.turns();
        let turn = self.try_take(&turns)?.then(|| Turn(self));
        let ledger = (0..100).find_map(|_| Ledger::read(&turns).transpose()).transpose()?;
        let Ledger { block, inside, unfinished, mut lost } = ledger.unwrap_or_default();
        lost.extend((inside && turn.is_some()).then_some(block));
        drop(turn);
        let directory = Directory::get()?;
        let orphans = unfinished.iter().filter(|block| directory.is_gone(block.member));
        self.state.lock().told.extend(lost.into_iter().chain(orphans.map(|block| block.block)));
        Ok(())
    }

    fn try_take(&self, turns: &Arc<Turns>) -> Result<bool> {
        let mut state = self.state.lock();
        let is_free = state.holder.is_none() && Arc::ptr_eq(&state.turns, turns);
        let taken = is_free && turns.try_take()?;
        if taken {
            state.holder = Some(thread::current().id());
            turns.set_busy(true);
        }
        Ok(taken)
    }

    fn still_held(&self) -> Error {
        error!(
            Timeout,
            "another process or thread did not leave its block of the stream {} in time. It may \
             be stopped. Try again, or give a longer timeout.",
            self.name
        )
    }

    fn take(&self, deadline: Deadline) -> Result<Turn<'_>> {
        loop {
            let (turns, taken) = (self.turns(), Cell::new(false));
            let take = || {
                taken.set(self.try_take(&turns)?);
                Ok(taken.get() || !Arc::ptr_eq(&turns, &self.turns()))
            };
            if !turns.wait(deadline, &take)? {
                return Err(self.still_held());
            } else if taken.get() {
                return Ok(Turn(self));
            }
        }
    }

    /// Takes a turn on the stream's present file, and gives it up again while a stopped member
    /// cannot be met. One that has met it can go on meanwhile, and strikes its finished block from
    /// the ledger.
    fn take_and_settle(&self, deadline: Deadline) -> Result<(Turn<'_>, Ledger, Earlier)> {
        loop {
            let (turn, turns) = (self.take(deadline)?, self.turns());
            let (ledger, earlier) = match self.settle(&turns) {
                Err(error) if error.kind == Kind::Timeout && !deadline.left().is_zero() => continue,
                other => other?,
            };
            // The beacon is lit by now. So either this sees the removal, or whoever has the next
            // file sees the beacon.
            if turns.is_removed() {
                self.finish(&earlier, deadline)?;
                self.move_on(turn)?;
            } else if self.is_alone(&turns) {
                return Ok((turn, ledger, earlier));
            } else {
                drop(turn);
                self.outlast_earlier_files(&turns, deadline)?;
            }
        }
    }

    /// Leaves a removed file, on which no block is left and none can begin.
    fn move_on(&self, turn: Turn) -> Result<()> {
        let next = Arc::new(Turns::join(&self.name, Deadline::after(GRACE))?.after(&self.turns()));
        mark();
        std::mem::forget(turn);
        self.turns().give(|| {
            let state = &mut *self.state.lock();
            state.turns.set_busy(false);
            (state.turns, state.is_alone, state.holder) = (next, false, None);
        });
        Ok(())
    }

    /// Whether no block is left on an earlier file. None can begin there, so that lasts.
    fn is_alone(&self, turns: &Turns) -> bool {
        let mut state = self.state.lock();
        state.is_alone = state.is_alone || !turns.is_busy_elsewhere();
        state.is_alone
    }

    /// Waits for the blocks that had begun when a cleaning removed their file.
    fn outlast_earlier_files(&self, turns: &Turns, deadline: Deadline) -> Result<()> {
        let is_over = || Ok((turns.is_removed() || !turns.is_busy_elsewhere()).then_some(()));
        deadline.until(is_over)?.ok_or_else(|| self.still_held())?;
        // A death may have ended one, and kernels outlast their process.
        thread::sleep(GRACE);
        Ok(())
    }

    /// Reads the ledger during a turn, and brings it up to date with deaths and finished work.
    fn settle(&self, turns: &Turns) -> Result<(Ledger, Earlier)> {
        let Some(mut ledger) = Ledger::read(turns)? else {
            Ledger::new().write(turns)?;
            bail!(
                Protocol,
                "the record of the stream {} was damaged by a faulty process, so its earlier \
                 blocks may be unfinished. The stream starts afresh.",
                self.name
            );
        };
        let (mut earlier, mut lost) = (Earlier::new(), Vec::new());
        if std::mem::take(&mut ledger.inside) {
            // Its kernels may outlast its lock.
            thread::sleep(GRACE);
            lost.push(ledger.block);
        }
        for &Unfinished { block, member, fence } in &ledger.unfinished {
            if is_marked(turns, block)? {
                continue;
            }
            let connection = OwnerConnection::to(member, Deadline::NOW);
            let awaited = connection.map(|connection| PeerFence::new(&connection, fence));
            match awaited.and_then(|awaited| Ok((awaited.is_finished()?, awaited))) {
                Ok((finished, awaited)) => earlier.extend((!finished).then_some((block, awaited))),
                Err(error) if !matches!(error.kind, Kind::NotFound | Kind::PeerDied) => {
                    return Err(error);
                }
                Err(_) => lost.extend((!is_marked(turns, block)?).then_some(block)),
            }
        }
        ledger.unfinished.retain(|listed| earlier.iter().any(|(block, _)| *block == listed.block));
        if !lost.is_empty() {
            lost.into_iter().for_each(|block| ledger.lose(block));
            ledger.write(turns)?;
        }
        self.note_lost(ledger.lost.iter().copied());
        Ok((ledger, earlier))
    }

    fn note_lost(&self, lost: impl Iterator<Item = u64>) {
        let MemberState { told, untold, .. } = &mut *self.state.lock();
        let new: Vec<_> =
            lost.filter(|lost| !told.contains(lost) && !untold.contains(lost)).collect();
        untold.extend(new);
        untold.drain(..untold.len().saturating_sub(DEATHS_REMEMBERED));
    }

    /// Raises if a lost block has not been reported.
    fn report(&self) -> Result<()> {
        let MemberState { told, untold, .. } = &mut *self.state.lock();
        if untold.is_empty() {
            return Ok(());
        }
        told.extend(untold.drain(..));
        told.drain(..told.len().saturating_sub(DEATHS_REMEMBERED));
        bail!(
            PeerDied,
            "a process died, or its GPU work faulted, before its block of the stream {} was \
             finished, so what it wrote may be incomplete. The stream goes on: use it again.",
            self.name
        )
    }

    fn timeout(&self) -> Error {
        error!(
            Timeout,
            "the GPU did not finish the blocks of the stream {} in time. Wait again, or give a \
             longer timeout.",
            self.name
        )
    }

    fn finish(&self, earlier: &Earlier, deadline: Deadline) -> Result<()> {
        let over =
            || Ok(earlier.iter().all(|(_, a)| !matches!(a.is_finished(), Ok(false))).then_some(()));
        deadline.until(over)?.ok_or_else(|| self.timeout())?;
        let lost = earlier.iter().filter(|(_, awaited)| awaited.is_finished().is_err());
        self.note_lost(lost.map(|&(block, _)| block));
        Ok(())
    }

    /// This member's stream on that GPU.
    fn stream(&self, gpu: &'static Gpu) -> Result<Stream> {
        let on_gpu = |stream: &Stream| stream.gpu == gpu;
        if let Some(stream) = self.state.lock().streams.iter().copied().find(on_gpu) {
            return Ok(stream);
        }
        let spare = PROCESS.lock().spare_streams.extract_if(.., |stream| on_gpu(stream)).next();
        let stream = spare.map_or_else(|| Stream::create_for_good(&gpu.enter()?), Ok)?;
        let streams = &mut self.state.lock().streams;
        streams.push(stream);
        Ok(streams.iter().copied().find(on_gpu).unwrap_or(stream))
    }

    /// Changes the block that this thread is in, if it is in one.
    fn with_own_block<T>(&self, change: impl FnOnce(&mut OpenBlock) -> T) -> Option<T> {
        let state = &mut *self.state.lock();
        state.block.as_mut().filter(|_| state.holder == Some(thread::current().id())).map(change)
    }

    /// Begins a block, and returns its stream. Its work follows every earlier block, and what the
    /// `outer` streams have so far. Where no stream can wait for the earlier blocks, this does.
    pub fn enter(
        &self,
        gpu: Option<&'static Gpu>,
        outer: &[Stream],
        timeout: Option<f64>,
    ) -> Result<Option<Stream>> {
        let (deadline, _tidy) = (Deadline::seconds("timeout", timeout)?, reaper::tidy_guard()?);
        let follow_outer = |stream: Option<Stream>| {
            stream.map_or(Ok(()), |stream| outer.iter().try_for_each(|&other| stream.follow(other)))
        };
        if let Some(stream) = self.with_own_block(|block| block.stream) {
            follow_outer(stream)?;
            self.with_own_block(|block| block.depth += 1);
            return Ok(stream);
        }
        let stream = gpu.map(|gpu| Owner::get().and_then(|_| self.stream(gpu))).transpose()?;
        let (turn, mut ledger, earlier) = self.take_and_settle(deadline)?;
        self.report()?;
        follow_outer(stream)?;
        match stream {
            Some(stream) if earlier.len() < MAX_UNFINISHED && stream.gpu.reaches_fences() => {
                stream.refuse_capture()?;
                // One that has failed since is reported by the next call.
                let order =
                    |(_, awaited): &(u64, PeerFence)| match awaited.precede(stream, deadline) {
                        Err(error) if error.kind == Kind::PeerDied => Ok(()),
                        other => other,
                    };
                earlier.iter().try_for_each(order)?;
            }
            _ => {
                self.finish(&earlier, deadline).and_then(|()| self.report())?;
                ledger.unfinished.clear();
            }
        }
        (ledger.block, ledger.inside) = (ledger.block.wrapping_add(1), true);
        ledger.write(&self.turns())?;
        self.state.lock().block = Some(OpenBlock { ledger, earlier, stream, depth: 1 });
        std::mem::forget(turn);
        Ok(stream)
    }

    /// Ends the block, and puts the `outer` streams' later work behind it.
    pub fn leave(self: &Arc<Self>, outer: &[Stream]) -> Result<()> {
        let mut state = self.state.lock();
        let Some(block) = &mut state.block else {
            bail!(InvalidArgument, "this process is in no block of the stream {}", self.name);
        };
        block.depth -= 1;
        let (stream, last) = (block.stream, state.block.take_if(|block| block.depth == 0));
        drop(state);
        let published = last.map_or(Ok(()), |block| self.publish(block, Turn(self)));
        let lead = |stream| outer.iter().try_for_each(|other: &Stream| other.follow(stream));
        published.and(stream.map_or(Ok(()), lead))
    }

    /// If this fails the ledger still says `inside`, and the others take the block as lost.
    fn publish(self: &Arc<Self>, block: OpenBlock, _: Turn) -> Result<()> {
        static MARKER: PerProcess<Ticker> = PerProcess::new();
        let OpenBlock { mut ledger, stream, .. } = block;
        if let Some(stream) = stream {
            let (owner, _tidy) = (Owner::get()?, reaper::tidy_guard()?);
            let chore = || mark().then_some(MARK_INTERVAL);
            let marker =
                MARKER.get_or_try(|| Ticker::start("cudashare-mark", &exit::PROCESS, chore))?;
            let (block, fence) = (ledger.block, owner.fences.signal(&stream.enter()?, stream)?);
            ledger.unfinished.retain(|earlier| earlier.member != owner.id);
            ledger.unfinished.push(Unfinished { block, member: owner.id, fence });
            let (name, unmarked) = (self.name.clone(), (Arc::clone(self), block, fence));
            let mut process = PROCESS.lock();
            self.state.lock().is_unfinished = true;
            let _dropped_outside_the_lock = process.unmarked.insert(name, unmarked);
            drop(process);
            marker.ring(MARK_INTERVAL);
        }
        ledger.inside = false;
        ledger.write(&self.turns())
    }

    /// Waits until every block that has begun, in any process, has finished.
    pub fn synchronize(&self, timeout: Option<f64>) -> Result<()> {
        let (deadline, _tidy) = (Deadline::seconds("timeout", timeout)?, reaper::tidy_guard()?);
        let earlier = match self.with_own_block(|block| (block.stream, block.earlier.clone())) {
            Some((Some(stream), _)) if !stream.finish(&stream.enter()?, deadline)? => {
                return Err(self.timeout());
            }
            Some((_, earlier)) => earlier,
            None => {
                self.take_and_settle(deadline).and_then(|found| self.report().map(|()| found.2))?
            }
        };
        let finished = self.finish(&earlier, deadline);
        mark();
        finished.and_then(|()| self.report())
    }
}

impl Drop for Member {
    fn drop(&mut self) {
        PROCESS.lock().spare_streams.append(&mut self.state.lock().streams);
    }
}
