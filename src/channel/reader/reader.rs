//! The receiving end of one or more channels.

use std::os::fd::{AsFd, AsRawFd, RawFd};
use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Arc, MutexGuard, Weak};
use std::time::Duration;

use super::Frame;
use super::discovery::Discovery;
use super::sources::{Gathering, Sources};
use super::subscription::Subscription;
use crate::channel::names::Follower;
use crate::channel::pages::ReaderBell;
use crate::channel::waiting::{Step, wait};
use crate::cuda::Place;
use crate::lease::reaper;
use crate::os::socket::Socket;
use crate::os::trace::step;
use crate::os::{Deadline, Fd, Mutex};
use crate::peer::Service;
use crate::tensor::Receiver;
use crate::wire::Pattern;
use crate::wire::message::Mode;
use crate::{Doing, Error, Result};

/// Even with `timeout=0`, a call waits so long for another thread's attempt to end.
const TIME_FOR_OTHERS: Duration = Duration::from_millis(100);

#[derive(Clone, Copy, Debug, PartialEq)]
pub struct ReaderOptions {
    pub mode: Mode,
    /// Only finished frames are returned.
    pub host_wait: bool,
    pub reconnect: bool,
    /// Frames are copied there if they are elsewhere.
    pub device: Option<Place>,
    pub spin: Duration,
}

impl Default for ReaderOptions {
    fn default() -> Self {
        let spin = Duration::from_micros(50);
        Self { mode: Mode::All, host_wait: false, reconnect: false, device: None, spin }
    }
}

impl ReaderOptions {
    pub fn mode(text: &str) -> Result<Mode> {
        match text {
            "all" => Ok(Mode::All),
            "queue" => Ok(Mode::Queue),
            "latest" => Ok(Mode::Latest),
            _ => bail!(InvalidArgument, r#"mode must be "all", "queue" or "latest", not {text:?}"#),
        }
    }

    /// The CPU has no stream to order, so a frame that is copied to it is waited for as well.
    pub fn finishes(self) -> bool {
        self.host_wait || self.device == Some(Place::Host)
    }
}

/// What calls in progress and the finder use. Its end closes every connection.
pub struct ReaderState {
    pub options: ReaderOptions,
    pub alarm: Arc<ReaderBell>,
    pub bell_file: Fd,
    /// The other end of the alarm's socket.
    readable: Socket,
    /// It is not held while a call sleeps, so a signal handler or another thread may make one too.
    sources: Mutex<Sources>,
    /// Relaxed, like the next: the bell's fences order both.
    closed: AtomicBool,
    /// Someone has asked for `readable`.
    polled: AtomicBool,
}

fn closed() -> Error {
    error!(Closed, "this reader is closed. Make a new Reader to receive more.")
}

impl ReaderState {
    pub fn is_closed(&self) -> bool {
        self.closed.load(Ordering::Relaxed)
    }

    pub fn add(&self, subscription: Subscription, rank: usize, follows: bool) {
        let has_frames =
            |subscription: &Subscription| subscription.has_frames() || subscription.has_ended();
        let mut sources = self.sources.lock();
        // A sleeper looks under the lock, so it finds the feed.
        if has_frames(&subscription) {
            self.alarm.ring();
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
            self.alarm.bell().arm();
            if sources.has_news() || self.is_closed() {
                self.alarm.ring();
            }
        }
    }

    /// `None` at the deadline.
    fn call<T>(
        &self,
        deadline: Deadline,
        mut attempt: impl FnMut(&mut Sources) -> Result<Step<T>>,
    ) -> Result<Option<T>> {
        let (_tidy, mut reaped) = (reaper::tidy_guard()?, false);
        let result = wait(self.alarm.bell(), deadline, self.options.spin, || {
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

    fn timeout(&self, what: &str, places: Option<&[usize]>) -> Error {
        let names = self.sources.try_lock().map(|sources| sources.names(places).join(", "));
        let names = names.filter(|names| !names.is_empty()).unwrap_or_else(|| "any writer".into());
        error!(Timeout, "no frame was ready in time from {names}. {what}")
    }
}

pub struct Reader {
    options: ReaderOptions,
    /// `None` once it is closed.
    shared: Mutex<Option<Arc<ReaderState>>>,
    /// Its thread keeps it.
    follower: Weak<Follower>,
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
        let _ = Service::get()?.listen();
        let discovery = Discovery::new(names, options.reconnect);
        let (readable, poke) = Socket::pair().doing("make a socket")?;
        let ((alarm, bell_file), (closed, polled)) =
            (ReaderBell::create(poke)?, Default::default());
        let (alarm, sources) =
            (Arc::new(alarm), Mutex::new(Sources::new(options.mode, discovery.follows_any())));
        let shared =
            Arc::new(ReaderState { options, alarm, bell_file, readable, sources, closed, polled });
        let follower = discovery.start(&shared, deadline)?;
        Ok(Self { options, shared: Mutex::new(Some(shared)), follower })
    }

    pub fn options(&self) -> ReaderOptions {
        self.options
    }

    fn shared(&self) -> Result<Arc<ReaderState>> {
        self.shared.lock().clone().ok_or_else(closed)
    }

    /// A frame is large, and moving it from call to call takes longer than allocating it.
    pub fn recv(&self, timeout: Option<f64>, receiver: &dyn Receiver) -> Result<Box<Frame>> {
        let (deadline, shared) = (Deadline::seconds("timeout", timeout)?, self.shared()?);
        let frame = shared.call(deadline, |sources| sources.next(receiver, deadline))?;
        step("make the frame, and unlock");
        frame.ok_or_else(|| shared.timeout("Try again, or give a longer timeout.", None))
    }

    /// The next frame of every source, or of those that have one `window` seconds after the first.
    pub fn gather(
        &self,
        timeout: Option<f64>,
        window: Option<f64>,
        receiver: &dyn Receiver,
    ) -> Result<Vec<Frame>> {
        let (deadline, shared) = (Deadline::seconds("timeout", timeout)?, self.shared()?);
        Deadline::seconds("window", window)?;
        let window = window.map(|seconds| (seconds * 1e9) as u64);
        let mut gathering = Gathering { window, ends: None, missing: Vec::new() };
        let frames = shared.call(deadline, |all| all.gather(&mut gathering, receiver, deadline))?;
        let remedy = "No frame was consumed. With window=, gather does without late sources.";
        frames.ok_or_else(|| shared.timeout(remedy, Some(&gathering.missing)))
    }

    /// A descriptor that is readable while `recv` has something to return or to raise.
    pub fn fileno(&self) -> Result<RawFd> {
        let shared = self.shared()?;
        if !shared.polled.swap(true, Ordering::Relaxed) {
            shared.rest(&mut shared.sources.lock());
        }
        Ok(shared.readable.as_fd().as_raw_fd())
    }

    /// Frames that were received stay valid. Calls in progress raise.
    pub fn close(&self) {
        let Some(shared) = self.shared.lock().take() else { return };
        shared.closed.store(true, Ordering::Relaxed);
        shared.alarm.ring();
        self.follower.upgrade().inspect(|follower| follower.stop());
        drop(shared);
        reaper::tidy_soon();
    }
}

impl Drop for Reader {
    fn drop(&mut self) {
        self.close();
    }
}
