//! A reader's calls. Each keeps the state alive, so `close` need not wait for them.

use std::collections::BTreeSet;
use std::os::fd::RawFd;
use std::sync::{Arc, Weak};

use super::discovery::{Discovery, follows};
use super::required;
use super::sources::Gathering;
use super::state::{ReaderState, closed};
use super::{Frame, ReaderOptions};
use crate::Result;
use crate::channel::names::Follower;
use crate::lease::{reaper, tidy_soon};
use crate::os::{Deadline, Mutex, shortage, step};
use crate::peer::listen;
use crate::tensor::Receiver;
use crate::wire::Pattern;

pub struct Reader {
    /// `None` once it is closed.
    state: Mutex<Option<Arc<ReaderState>>>,
    /// Its thread keeps it.
    follower: Option<Weak<Follower>>,
}

impl Reader {
    /// Waits up to `timeout` for a writer of each name that is not followed.
    pub fn open(names: Vec<Pattern>, options: ReaderOptions, timeout: Option<f64>) -> Result<Self> {
        let deadline = Deadline::seconds("timeout", timeout)?;
        if names.is_empty() {
            bail!(InvalidArgument, "a reader needs at least one name or pattern");
        }
        let _tidy = reaper::tidy_guard()?;
        // So that `ls` lists a reader that has no writer yet.
        let _ = listen();
        let follows_any = options.reconnect || names.iter().any(|name| name.exact().is_none());
        let state = shortage::retrying(|| ReaderState::new(options, follows_any))?;
        let follower = follows_any.then(|| Discovery::start(names.clone(), &state)).transpose()?;
        // From here on, a failure closes it.
        let this = Self { state: Mutex::new(Some(Arc::clone(&state))), follower };
        let exact = names.iter().enumerate().filter_map(|(rank, name)| Some((rank, name.exact()?)));
        let mut seen = BTreeSet::new();
        let is_required =
            |&(_, name): &_| !follows(&names, options.reconnect, name) && seen.insert(name);
        required::join_all(&state, exact.filter(is_required).collect(), deadline).map(|()| this)
    }

    fn state(&self) -> Result<Arc<ReaderState>> {
        self.state.lock().clone().ok_or_else(closed)
    }

    /// A frame is large, and moving it from call to call takes longer than allocating it.
    pub fn recv(&self, timeout: Option<f64>, receiver: &dyn Receiver) -> Result<Box<Frame>> {
        let (deadline, state) = (Deadline::seconds("timeout", timeout)?, self.state()?);
        let frame = state.call(deadline, |sources| sources.next(receiver))?;
        step("make the frame, and unlock");
        frame.ok_or_else(|| state.timeout("Try again, or give a longer timeout.", None))
    }

    /// The next frame of every source, or of those that have one `window` seconds after the first.
    pub fn gather(
        &self,
        timeout: Option<f64>,
        window: Option<f64>,
        receiver: &dyn Receiver,
    ) -> Result<Vec<Frame>> {
        let (deadline, state) = (Deadline::seconds("timeout", timeout)?, self.state()?);
        Deadline::seconds("window", window)?;
        let window = window.map(|seconds| (seconds * 1e9) as u64);
        let mut gathering = Gathering { window, ends: None, missing: Vec::new() };
        let frames = state.call(deadline, |all| all.gather(&mut gathering, receiver, deadline))?;
        let remedy = "No frame was consumed. With window=, gather does without late sources.";
        frames.ok_or_else(|| state.timeout(remedy, Some(&gathering.missing)))
    }

    /// A descriptor that is readable while `recv` has something to return or to raise.
    pub fn fileno(&self) -> Result<RawFd> {
        Ok(self.state()?.fileno())
    }

    /// Frames that were received stay valid. Calls in progress raise.
    pub fn close(&self) {
        let Some(state) = self.state.lock().take() else { return };
        state.close();
        self.follower.as_ref().and_then(Weak::upgrade).inspect(|follower| follower.stop());
        drop(state);
        tidy_soon();
    }
}

impl Drop for Reader {
    fn drop(&mut self) {
        self.close();
    }
}
