//! What a reader's calls and its discovery share, and the loop in which a call waits.

use std::os::fd::{AsFd, AsRawFd, RawFd};
use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Arc, MutexGuard};
use std::time::Duration;

use super::ReaderOptions;
use super::connection::ReaderSetup;
use super::sources::Sources;
use super::subscription::Subscription;
use crate::channel::pages::ReaderBell;
use crate::channel::waiting::{Step, wait};
use crate::lease::reaper;
use crate::os::{Deadline, Mutex, Socket};
use crate::{Doing, Error, Result};

/// Even with `timeout=0`, a call waits so long for another thread's attempt to end.
const TIME_FOR_OTHERS: Duration = Duration::from_millis(100);

/// What calls in progress and the discovery use. Its end closes every connection.
pub struct ReaderState {
    pub setup: ReaderSetup,
    /// The other end of the bell's socket.
    readable: Socket,
    /// It is not held while a call sleeps, so a signal handler or another thread may make one too.
    sources: Mutex<Sources>,
    /// Relaxed, like the next: the bell's fences order both.
    closed: AtomicBool,
    /// Someone has asked for `readable`.
    polled: AtomicBool,
}

pub fn closed() -> Error {
    error!(Closed, "this reader is closed. Make a new Reader to receive more.")
}

impl ReaderState {
    /// `follows` says that more sources may come at any time.
    pub fn new(options: ReaderOptions, follows: bool) -> Result<Self> {
        let (readable, poke) = Socket::pair().doing("make a socket")?;
        let (bell, bell_file) = ReaderBell::create(poke)?;
        let setup = ReaderSetup { options, bell: Arc::new(bell), bell_file };
        let sources = Mutex::new(Sources::new(options.mode, follows));
        Ok(Self { setup, readable, sources, closed: false.into(), polled: false.into() })
    }

    pub fn close(&self) {
        self.closed.store(true, Ordering::Relaxed);
        self.setup.bell.ring();
    }

    pub fn fileno(&self) -> RawFd {
        if !self.polled.swap(true, Ordering::Relaxed) {
            self.rest(&mut self.sources.lock());
        }
        self.readable.as_fd().as_raw_fd()
    }

    pub fn is_closed(&self) -> bool {
        self.closed.load(Ordering::Relaxed)
    }

    pub fn add(&self, subscription: Subscription, rank: usize, follows: bool) {
        let mut sources = self.sources.lock();
        // A sleeper looks under the lock, so it finds the subscription.
        if subscription.has_frames() || subscription.has_ended() {
            self.setup.bell.ring();
        }
        sources.add(subscription, rank, follows);
    }

    fn lock(&self, deadline: Deadline) -> Result<Option<MutexGuard<'_, Sources>>> {
        match self.sources.try_lock() {
            Some(sources) => Ok(Some(sources)),
            None => deadline.at_least(TIME_FOR_OTHERS).until(|| Ok(self.sources.try_lock())),
        }
    }

    /// Ends a call, and leaves the descriptor readable exactly if there is news.
    fn rest(&self, sources: &mut Sources) {
        sources.rest();
        if self.polled.load(Ordering::Relaxed) {
            self.readable.drain();
            self.setup.bell.words().arm();
            if sources.has_news() || self.is_closed() {
                self.setup.bell.ring();
            }
        }
    }

    /// `None` at the deadline.
    pub fn call<T>(
        &self,
        deadline: Deadline,
        mut attempt: impl FnMut(&mut Sources) -> Result<Step<T>>,
    ) -> Result<Option<T>> {
        let (_tidy, mut reaped) = (reaper::tidy_guard()?, false);
        let result = wait(self.setup.bell.words(), deadline, self.setup.options.spin, || {
            if self.is_closed() {
                return Err(closed());
            }
            let Some(mut sources) = self.lock(deadline)? else { return Ok(Step::again(true)) };
            let step = attempt(&mut sources)?;
            match step {
                Step::Done(_) => self.rest(&mut sources),
                // While there is time, so that the next frame need not wait for it.
                Step::Again { .. } if !std::mem::replace(&mut reaped, true) => sources.reap(),
                Step::Again { .. } => {}
            }
            Ok(step)
        });
        if !matches!(result, Ok(Some(_)))
            && let Ok(Some(mut sources)) = self.lock(Deadline::NOW)
        {
            self.rest(&mut sources);
        }
        result
    }

    pub fn timeout(&self, what: &str, places: Option<&[usize]>) -> Error {
        let names = self.sources.try_lock().map(|sources| sources.names(places).join(", "));
        let names = names.filter(|names| !names.is_empty()).unwrap_or_else(|| "any writer".into());
        error!(Timeout, "no frame was ready in time from {names}. {what}")
    }
}
