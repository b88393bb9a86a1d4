//! Finds and joins a reader's writers: the first ones for its caller, later ones on a thread.

use std::collections::BTreeMap;
use std::sync::{Arc, Weak};
use std::time::Duration;

use super::state::ReaderState;
use super::subscription::Subscription;
use crate::channel::names::{self, Follower, WriterId};
use crate::os::{Deadline, SIGNAL_INTERVAL, check_signals, now, thread};
use crate::peer::Directory;
use crate::wire::{Name, Pattern};
use crate::{Doing, Error, Kind, Result};

/// The pause before another try at a writer that is stopped, or that could not be joined.
const RETRY: Duration = Duration::from_secs(1);

pub struct Discovery {
    wanted: Vec<Pattern>,
    reconnect: bool,
    /// For each name: the last writer that was tried, and how many were joined.
    known: BTreeMap<Name, (WriterId, u64)>,
    /// When to try again.
    failed: BTreeMap<WriterId, u64>,
}

impl Discovery {
    pub fn new(wanted: Vec<Pattern>, reconnect: bool) -> Self {
        Self { wanted, reconnect, known: BTreeMap::new(), failed: BTreeMap::new() }
    }

    pub fn follows_any(&self) -> bool {
        self.reconnect || self.wanted.iter().any(|pattern| pattern.exact().is_none())
    }

    fn follows(&self, name: &Name) -> bool {
        self.reconnect || self.wanted.iter().any(|p| p.exact().is_none() && p.matches(name))
    }

    fn joined(&self, name: &Name) -> u64 {
        self.known.get(name).map_or(0, |&(_, joined)| joined)
    }

    /// The names that must have a writer, and have had none.
    fn absent(&self) -> impl Iterator<Item = &Name> {
        let exact = self.wanted.iter().filter_map(Pattern::exact);
        exact.filter(|name| !self.follows(name) && self.joined(name) == 0)
    }

    /// Joins the writers that are new. `deadline` is for those that must be there.
    fn scan(&mut self, reader: &ReaderState, deadline: Deadline) -> Result<()> {
        let exact: Option<Vec<&Name>> = self.wanted.iter().map(Pattern::exact).collect();
        let found = match exact {
            Some(all) => all.into_iter().filter_map(|n| names::find(n).transpose()).collect(),
            None => names::all(),
        }?;
        self.failed.retain(|failed, _| found.iter().any(|(_, writer)| writer == failed));
        for (name, writer) in found {
            let Some(rank) = self.wanted.iter().position(|p| p.matches(&name)) else { continue };
            let (follows, epoch) = (self.follows(&name), self.joined(&name));
            let tried = self.known.get(&name).is_some_and(|&(last, _)| last == writer);
            let resting = self.failed.get(&writer).is_some_and(|&until| now() < until);
            if tried || resting || !follows && epoch > 0 {
                continue;
            }
            let deadline = if follows { Deadline::NOW } else { deadline };
            match Subscription::join((name.clone(), writer), epoch, &reader.setup, deadline) {
                Ok(joined) => {
                    self.failed.remove(&writer);
                    self.known.insert(name, (writer, epoch + u64::from(joined.is_some())));
                    joined.into_iter().for_each(|joined| reader.add(joined, rank, follows));
                }
                Err(error) if !follows || error.kind == Kind::Interrupted => return Err(error),
                Err(_) => _ = self.failed.insert(writer, now() + RETRY.as_nanos() as u64),
            }
        }
        Ok(())
    }

    fn not_found(&self) -> Error {
        let names = self.absent().map(Name::to_string).collect::<Vec<_>>().join(", ");
        let directory = Directory::get().map_or_else(|_| "?".into(), Directory::to_string);
        error!(
            NotFound,
            "no live process writes to {names} in {directory}. Check the name, give a longer \
             timeout or reconnect=True, and give both processes the same CUDASHARE_DIR (for \
             containers: --ipc=host, or a common volume)."
        )
    }

    /// Waits for the writers that must be there. Returns what stops the search for later ones.
    pub fn start(
        mut self,
        reader: &Arc<ReaderState>,
        deadline: Deadline,
    ) -> Result<Weak<Follower>> {
        if !self.follows_any() {
            self.scan(reader, deadline)?;
            if self.absent().next().is_none() {
                return Ok(Weak::new());
            }
        }
        // A writer makes its link and then knocks, so it is in the scan or it finds this socket.
        let follower = Arc::new(Follower::listen()?);
        self.scan(reader, deadline)?;
        while self.absent().next().is_some() {
            if deadline.left().is_zero() {
                return Err(self.not_found());
            }
            let knocks = follower.knocks(deadline.left().min(5 * SIGNAL_INTERVAL));
            let _waiting = knocks.doing("accept a connection")?;
            check_signals()?;
            self.scan(reader, deadline)?;
        }
        if !self.follows_any() {
            return Ok(Weak::new());
        }
        let (reader, theirs) = (Arc::downgrade(reader), Arc::clone(&follower));
        thread::spawn("cudashare-find", move || self.follow(&reader, &theirs))?;
        Ok(Arc::downgrade(&follower))
    }

    fn follow(mut self, reader: &Weak<ReaderState>, follower: &Follower) {
        let mut retry = !self.failed.is_empty();
        loop {
            let knocks = follower.knocks(if retry { RETRY } else { Duration::MAX });
            let Some(reader) = reader.upgrade().filter(|reader| !reader.is_closed()) else {
                return;
            };
            retry = self.scan(&reader, Deadline::FOREVER).is_err() || !self.failed.is_empty();
            drop(reader);
            // Out of descriptors. The knock stays queued, so do not spin on it.
            if knocks.is_err() {
                std::thread::sleep(SIGNAL_INTERVAL);
            }
        }
    }
}
