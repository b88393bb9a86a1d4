//! The steps of an update. A binding does its own work between them, and can still go back.

use std::sync::Arc;

use super::inbox::Inbox;
use super::version::{Version, VersionData};
use super::windows::Windows;
use crate::lease::reaper;
use crate::os::{Deadline, Mutex};
use crate::peer::Directory;
use crate::share::{OpenOptions, not_published, open_held};
use crate::tensor::{Opened, Receiver};
use crate::wire::{EncodedMeta, Name};
use crate::{Kind, Result};

#[derive(Default)]
struct Steps {
    /// `None` before the first version, and for a follower that copies.
    windows: Option<Windows>,
    /// From `next` until `end`.
    next: Option<Arc<Version>>,
    /// What was mapped before it, from `switch` until `end`.
    previous: Option<Arc<Version>>,
}

/// An update is `next`, then `switch` and `tensors` as needed, then `end`. One runs at a time.
pub struct Updater {
    inbox: Arc<Inbox>,
    steps: Mutex<Steps>,
}

impl Updater {
    /// With `copies`, it only holds each version for its caller to open.
    pub fn new(name: &Name, copies: bool) -> Result<Self> {
        Ok(Self { inbox: Inbox::open(name, copies)?, steps: Mutex::default() })
    }

    /// Waits for a live publisher of the name, and then until its version is finished.
    pub fn first(&self, timeout: Option<f64>) -> Result<u64> {
        let deadline = Deadline::seconds("timeout", timeout)?;
        loop {
            match self.inbox.next(deadline, true) {
                Ok(Some(version)) => return Ok(self.begin(version)),
                Ok(None) if self.inbox.is_unanswered() => bail!(
                    Timeout,
                    "the publisher of {} did not answer in time. It may be stopped: try again, or \
                     give a longer timeout.",
                    self.inbox.name
                ),
                Ok(None) => return Err(not_published(&self.inbox.name, Directory::get()?)),
                Err(error) if error.kind == Kind::PeerDied => {}
                Err(error) => return Err(error),
            }
        }
    }

    /// The number of a finished version that is later than the last, if one comes in time.
    pub fn next(&self, timeout: Option<f64>) -> Result<Option<u64>> {
        let version = self.inbox.next(Deadline::seconds("timeout", timeout)?, false)?;
        Ok(version.map(|version| self.begin(version)))
    }

    fn begin(&self, version: Arc<Version>) -> u64 {
        self.steps.lock().next.insert(version).number
    }

    pub fn meta(&self) -> EncodedMeta {
        self.steps.lock().next.as_ref().map(|next| next.meta.clone()).unwrap_or_default()
    }

    /// Maps it. Returns whether `tensors` would give another tree than the last time.
    pub fn switch(&self, receiver: &dyn Receiver) -> Result<bool> {
        let (steps, _tidy) = (&mut *self.steps.lock(), reaper::tidy_guard()?);
        let (name, next) = (&self.inbox.name, steps.next.as_ref().expect("`next` has found it"));
        let Some(windows) = &steps.windows else {
            steps.windows = Some(Windows::open(name, Arc::clone(next), receiver)?);
            return Ok(true);
        };
        let (is_other, previous) = (windows.check(name, next)?, windows.shown());
        windows.switch(next, receiver)?;
        steps.previous = Some(previous);
        Ok(is_other)
    }

    /// What is mapped or, for a follower that copies, the next version as `open` gives it.
    pub fn tensors(&self, options: OpenOptions, receiver: &dyn Receiver) -> Result<Opened> {
        let steps = self.steps.lock();
        if let Some(windows) = &steps.windows {
            return windows.tensors();
        }
        let next = steps.next.clone().expect("`next` has found it");
        drop(steps);
        let VersionData::Openable(body) = &next.data else { unreachable!("it was not imported") };
        open_held((&next.hold, body), (&self.inbox.name, next.number), options, receiver)
    }

    /// How many storages over the windows are alive.
    pub fn storages(&self) -> usize {
        self.steps.lock().windows.as_ref().map_or(0, Windows::storages)
    }

    /// Maps what was mapped before `switch`, if that has run, and says whether it has.
    pub fn undo(&self, receiver: &dyn Receiver) -> Result<bool> {
        let steps = &mut *self.steps.lock();
        let Some((windows, previous)) = steps.windows.as_ref().zip(steps.previous.take()) else {
            return Ok(false);
        };
        windows.switch(&previous, receiver).map(|()| true)
    }

    /// Lets go of what is not mapped. Unless the version `is_spent`, `next` may give it again.
    pub fn end(&self, is_spent: bool) {
        let mut steps = self.steps.lock();
        let (next, previous) = (steps.next.take(), steps.previous.take());
        drop(steps);
        if let Some(next) = next.filter(|_| is_spent) {
            self.inbox.consumed(&next, previous.unwrap_or_else(|| Arc::clone(&next)));
        }
    }

    /// Its tensors keep their version.
    pub fn close(&self) {
        self.inbox.close();
    }
}

impl Drop for Updater {
    fn drop(&mut self) {
        self.close();
    }
}
