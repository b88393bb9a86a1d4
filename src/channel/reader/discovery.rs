//! Follows a reader's patterns, and its names if it reconnects.
//!
//! One thread hears the knocks. Each process that has writers to join gets a thread until they are
//! joined, so one that is stopped holds up no other.

use std::collections::btree_map::Entry;
use std::collections::{BTreeMap, VecDeque};
use std::sync::{Arc, Weak};
use std::time::Duration;

use super::connection::{ReaderSetup, WriterConnection};
use super::state::ReaderState;
use super::subscription::{Arrival, Subscription};
use crate::Result;
use crate::channel::names::{self, Follower, Knocks, WriterId};
use crate::os::{Deadline, Mutex, SIGNAL_INTERVAL, shortage, thread};
use crate::peer::TIME_TO_ANSWER;
use crate::wire::{Mode, Name, Pattern, PeerId};

/// The pause before another try at a writer that could not be joined.
const RETRY: Duration = Duration::from_secs(1);
/// The names with no writer whose epochs are remembered.
const MAX_PAST_NAMES: usize = 4096;

/// A name's last writer.
struct KnownName {
    writer: WriterId,
    /// The epoch of the next that is joined.
    epoch: u64,
    /// `None` until that writer has answered.
    connection: Option<Weak<WriterConnection>>,
    /// Those who came while it was being joined, and until when a knock that names no channel may
    /// be its own.
    waiters: Vec<Waiter>,
    is_new_until: Deadline,
    /// Earlier ones that are still joined. One that lost its name in a cleaning may get it back.
    earlier: Vec<(WriterId, Weak<WriterConnection>)>,
}

impl KnownName {
    fn all_joined(self) -> Vec<(WriterId, Weak<WriterConnection>)> {
        let all = self.earlier.into_iter().chain(self.connection.map(|last| (self.writer, last)));
        all.filter(|(_, connection)| connection.strong_count() > 0).collect()
    }
}

struct JoinTask {
    source: (Name, WriterId),
    rank: usize,
    arrival: Arrival,
    is_retry: bool,
    /// Whoever waits for it.
    _waiter: Waiter,
}

type Waiter = Arc<dyn Send + Sync>;

#[derive(Default)]
struct Findings {
    names: BTreeMap<Name, KnownName>,
    /// The names that were in use when the past ones were last forgotten.
    in_use: usize,
    /// An unknown name starts here, so that the epochs of a forgotten one still rise.
    first_epoch: u64,
    /// A process has an entry for as long as it has a thread.
    tasks: BTreeMap<PeerId, VecDeque<JoinTask>>,
}

impl Findings {
    fn forget_past_names(&mut self) {
        if self.names.len() >= 2 * self.in_use + MAX_PAST_NAMES {
            let is_past = |_: &Name, known: &mut KnownName| {
                let is_gone = |joined: &Weak<_>| joined.strong_count() == 0;
                known.connection.as_ref().is_some_and(is_gone)
                    && known.earlier.iter().all(|(_, joined)| is_gone(joined))
            };
            let epochs = self.names.extract_if(.., is_past).map(|(_, known)| known.epoch);
            self.first_epoch = epochs.fold(self.first_epoch, u64::max);
            self.in_use = self.names.len();
        }
    }
}

pub struct Discovery {
    /// All of the reader's, since the first that matches gives a source its rank.
    wanted: Vec<Pattern>,
    reader: Weak<ReaderState>,
    setup: Arc<ReaderSetup>,
    follower: Arc<Follower>,
    findings: Mutex<Findings>,
}

/// Whether that name's writers may come and go.
pub fn follows(wanted: &[Pattern], reconnect: bool, name: &Name) -> bool {
    wanted.iter().any(|pattern| (reconnect || pattern.exact().is_none()) && pattern.matches(name))
}

impl Discovery {
    /// Joins the writers that are there and run. Returns what stops the search for later ones.
    pub fn start(wanted: Vec<Pattern>, reader: &Arc<ReaderState>) -> Result<Weak<Follower>> {
        // A writer makes its link and then knocks, so it is in the scan or it finds this socket.
        let (follower, findings) = (shortage::retrying(Follower::listen)?, Mutex::default());
        let (setup, reader) = (Arc::clone(&reader.setup), Arc::downgrade(reader));
        let this = Arc::new(Self { wanted, reader, setup, follower, findings });
        let (stopper, waiter): (_, Waiter) = (Arc::downgrade(&this.follower), Arc::new(()));
        let joined = || Ok((Arc::strong_count(&waiter) == 1).then_some(()));
        let started = shortage::retrying(|| this.scan(Arrival::Late, &waiter)).and_then(|()| {
            let theirs = Arc::clone(&this);
            thread::spawn("cudashare-find", move || theirs.listen())?;
            Deadline::after(TIME_TO_ANSWER).until(joined)
        });
        if started.is_err() {
            this.follower.stop();
            this.reader.upgrade().inspect(|reader| reader.close());
        }
        started.map(|_| stopper)
    }

    fn listen(self: &Arc<Self>) {
        let mut has_missed = false;
        loop {
            let time = if has_missed { SIGNAL_INTERVAL } else { Duration::MAX };
            let heard = match shortage::retrying(|| self.follower.knocks(time)) {
                Ok(Some(knocks)) => self.hear(knocks, has_missed),
                Ok(None) => return,
                Err(error) => Err(error),
            };
            if let Err(error) = &heard {
                self.reader.upgrade().filter(|_| !has_missed).inspect(|r| r.complain(error));
                // A knock may stay queued, so do not spin on it.
                std::thread::sleep(5 * SIGNAL_INTERVAL);
            }
            has_missed = heard.is_err();
        }
    }

    fn hear(self: &Arc<Self>, Knocks { named, others }: Knocks, has_missed: bool) -> Result<()> {
        for (name, knock) in named {
            let waiter: Waiter = Arc::new(knock);
            let offer = |new| self.offer(new, Arrival::Waiting, &waiter, true);
            names::find(&name)?.map_or(Ok(()), offer)?;
        }
        if has_missed || others.is_some() {
            let waiter: Waiter = Arc::new(others);
            shortage::retrying(|| self.scan(Arrival::Waiting, &waiter))?;
        }
        Ok(())
    }

    fn scan(self: &Arc<Self>, arrival: Arrival, waiter: &Waiter) -> Result<()> {
        let exact: Option<Vec<&Name>> = self.wanted.iter().map(Pattern::exact).collect();
        let found = match exact {
            Some(all) => all.into_iter().filter_map(|n| names::find(n).transpose()).collect(),
            None => names::all(),
        }?;
        found.into_iter().try_for_each(|source| self.offer(source, arrival, waiter, false))
    }

    /// Has the writer joined, if it is wanted and new. `is_own` says that the waiter is that writer.
    fn offer(
        self: &Arc<Self>,
        (name, writer): (Name, WriterId),
        arrival: Arrival,
        waiter: &Waiter,
        is_own: bool,
    ) -> Result<()> {
        let is_followed = follows(&self.wanted, self.setup.options.reconnect, &name);
        let rank = self.wanted.iter().position(|pattern| pattern.matches(&name));
        let Some(rank) = rank.filter(|_| is_followed) else { return Ok(()) };
        let findings = &mut *self.findings.lock();
        if let Some(known) = findings.names.get_mut(&name).filter(|known| known.writer == writer) {
            if known.connection.is_none() && (is_own || !known.is_new_until.left().is_zero()) {
                known.waiters.push(Arc::clone(waiter));
            }
            return Ok(());
        }
        if let Entry::Vacant(tasks) = findings.tasks.entry(writer.0) {
            let this = Arc::clone(self);
            thread::spawn("cudashare-join", move || this.join_all(writer.0))?;
            tasks.insert(VecDeque::new());
        }
        findings.forget_past_names();
        let last = findings.names.remove(&name);
        let epoch = last.as_ref().map_or(findings.first_epoch, |last| last.epoch);
        let mut earlier = last.map_or_else(Vec::new, KnownName::all_joined);
        let connection = earlier.extract_if(.., |(id, _)| *id == writer).last().map(|it| it.1);
        let (is_joined, is_new_until) = (connection.is_some(), Deadline::after(TIME_TO_ANSWER));
        let known = KnownName { writer, epoch, connection, waiters: vec![], is_new_until, earlier };
        findings.names.insert(name.clone(), known);
        if is_joined {
            return Ok(());
        }
        let (source, _waiter) = ((name, writer), Arc::clone(waiter));
        let task = JoinTask { source, rank, arrival, is_retry: false, _waiter };
        findings.tasks.entry(writer.0).or_default().push_back(task);
        Ok(())
    }

    /// The next that still counts. With none, the process has no thread any more.
    fn next_task(&self, process: PeerId) -> Option<JoinTask> {
        let Findings { names, tasks, .. } = &mut *self.findings.lock();
        let is_current = |JoinTask { source: (name, writer), .. }: &JoinTask| {
            !self.setup.is_closed() && names.get(name).is_some_and(|known| known.writer == *writer)
        };
        let queue = tasks.get_mut(&process)?;
        let task = std::iter::from_fn(|| queue.pop_front()).find(is_current);
        task.or_else(|| tasks.remove(&process).and(None))
    }

    fn join_all(&self, process: PeerId) {
        while let Some(task) = self.next_task(process) {
            let error = match Subscription::join(&task.source, task.arrival, &self.setup, None) {
                Ok(joined) => {
                    self.add(&task, joined);
                    continue;
                }
                Err(error) => error,
            };
            if !task.is_retry {
                self.reader.upgrade().inspect(|reader| reader.complain(&error));
            }
            let (name, writer) = &task.source;
            if let Some(known) = self.findings.lock().names.get_mut(name) {
                known.waiters.retain(|_| known.writer != *writer);
            }
            let again = JoinTask { is_retry: true, _waiter: Arc::new(()), ..task };
            drop(task._waiter);
            let has_news = || {
                let tasks = &self.findings.lock().tasks;
                self.setup.is_closed() || tasks[&process].iter().any(|task| !task.is_retry)
            };
            let _ = Deadline::after(RETRY).until(|| Ok(has_news().then_some(())));
            self.findings.lock().tasks.entry(process).or_default().push_back(again);
        }
    }

    fn add(
        &self,
        JoinTask { source: (name, writer), rank, .. }: &JoinTask,
        joined: Option<Subscription>,
    ) {
        let mut findings = self.findings.lock();
        let Some(known) = findings.names.get_mut(name) else { return };
        let is_current = known.writer == *writer;
        // Its frames would come after its successor's, so they are dropped where that is allowed.
        let is_stale =
            !is_current && known.connection.is_some() && self.setup.options.mode != Mode::All;
        let connection = joined.as_ref().map_or_else(Weak::new, Subscription::connection);
        match is_current {
            true => known.connection = Some(connection),
            false => known.earlier.push((*writer, connection)),
        }
        if let Some((mut joined, reader)) = joined.zip(self.reader.upgrade()).filter(|_| !is_stale)
        {
            joined.epoch = known.epoch;
            known.epoch += 1;
            reader.add(joined, *rank, true);
        }
        known.waiters.retain(|_| !is_current);
    }
}
