//! The receiving end of one or more channels.

use std::os::fd::{AsFd, AsRawFd, RawFd};
use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Arc, MutexGuard, Weak};
use std::time::Duration;

use super::Frame;
use super::Mode;
use super::feed::Feed;
use super::finder::Finder;
use super::names::Follower;
use super::pages::Alarm;
use super::sources::{Gathering, Sources};
use super::waiting::{Step, wait};
use crate::cuda::Place;
use crate::manifest::Pattern;
use crate::os::socket::Socket;
use crate::os::trace::step;
use crate::os::{Fd, Mutex, Patience};
use crate::peer::{Service, reaper};
use crate::share::Receiver;
use crate::{Doing, Error, Result};

/// Even with `timeout=0`, a call waits so long for another thread's attempt to end.
const TIME_FOR_OTHERS: Duration = Duration::from_millis(100);

#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Options {
    pub mode: Mode,
    /// Only finished frames are returned.
    pub host_wait: bool,
    pub reconnect: bool,
    /// Frames are copied there if they are elsewhere.
    pub device: Option<Place>,
    pub spin: Duration,
}

impl Default for Options {
    fn default() -> Self {
        let spin = Duration::from_micros(50);
        Self { mode: Mode::All, host_wait: false, reconnect: false, device: None, spin }
    }
}

impl Options {
    pub fn mode(text: &str) -> Result<Mode> {
        match text {
            "all" => Ok(Mode::All),
            "queue" => Ok(Mode::Queue),
            "latest" => Ok(Mode::Latest),
            _ => bail!(InvalidArgument, r#"mode must be "all", "queue" or "latest", not {text:?}"#),
        }
    }

    /// The CPU has no stream to order, so a frame that is copied to it is waited for as well.
    pub(super) fn finishes(self) -> bool {
        self.host_wait || self.device == Some(Place::Host)
    }
}

/// What calls in progress and the finder use. Its end closes every connection.
pub(super) struct Shared {
    pub options: Options,
    pub alarm: Arc<Alarm>,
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

impl Shared {
    pub fn is_closed(&self) -> bool {
        self.closed.load(Ordering::Relaxed)
    }

    pub fn add(&self, feed: Feed, rank: usize, follows: bool) {
        let has_frames = |feed: &Feed| feed.has_frames() || feed.has_ended();
        let mut sources = self.sources.lock();
        // A sleeper looks under the lock, so it finds the feed.
        if has_frames(&feed) {
            self.alarm.ring();
        }
        sources.add(feed, rank, follows);
    }

    fn lock(&self, patience: Patience) -> Result<Option<MutexGuard<'_, Sources>>> {
        match self.sources.try_lock() {
            Some(sources) => Ok(Some(sources)),
            None => patience.at_least(TIME_FOR_OTHERS).until(|| Ok(self.sources.try_lock())),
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
        patience: Patience,
        mut attempt: impl FnMut(&mut Sources) -> Result<Step<T>>,
    ) -> Result<Option<T>> {
        let (_attention, mut reaped) = (reaper::attention()?, false);
        let result = wait(self.alarm.bell(), patience, self.options.spin, || {
            if self.is_closed() {
                return Err(closed());
            }
            let Some(mut sources) = self.lock(patience)? else { return Ok(Step::again(true)) };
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
            && let Ok(Some(mut sources)) = self.lock(Patience { deadline: 0 })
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
    options: Options,
    /// `None` once it is closed.
    shared: Mutex<Option<Arc<Shared>>>,
    /// Its thread keeps it.
    follower: Weak<Follower>,
}

impl Reader {
    /// Waits up to `timeout` for a writer of each name that is not followed.
    pub fn open(names: Vec<Pattern>, options: Options, timeout: Option<f64>) -> Result<Self> {
        let patience = Patience::seconds("timeout", timeout)?;
        if names.is_empty() {
            bail!(InvalidArgument, "a reader needs at least one name or pattern");
        }
        let _attention = reaper::attention()?;
        // So that `ls` lists a reader that has no writer yet.
        let _ = Service::get()?.listen();
        let finder = Finder::new(names, options.reconnect);
        let (readable, poke) = Socket::pair().doing("make a socket")?;
        let ((alarm, bell_file), (closed, polled)) = (Alarm::create(poke)?, Default::default());
        let (alarm, sources) =
            (Arc::new(alarm), Mutex::new(Sources::new(options.mode, finder.follows_any())));
        let shared =
            Arc::new(Shared { options, alarm, bell_file, readable, sources, closed, polled });
        let follower = finder.start(&shared, patience)?;
        Ok(Self { options, shared: Mutex::new(Some(shared)), follower })
    }

    pub fn options(&self) -> Options {
        self.options
    }

    fn shared(&self) -> Result<Arc<Shared>> {
        self.shared.lock().clone().ok_or_else(closed)
    }

    /// A frame is large, and moving it from call to call takes longer than allocating it.
    pub fn recv(&self, timeout: Option<f64>, receiver: &dyn Receiver) -> Result<Box<Frame>> {
        let (patience, shared) = (Patience::seconds("timeout", timeout)?, self.shared()?);
        let frame = shared.call(patience, |sources| sources.next(receiver, patience))?;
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
        let (patience, shared) = (Patience::seconds("timeout", timeout)?, self.shared()?);
        Patience::seconds("window", window)?;
        let window = window.map(|seconds| (seconds * 1e9) as u64);
        let mut gathering = Gathering { window, ends: None, missing: Vec::new() };
        let frames = shared.call(patience, |all| all.gather(&mut gathering, receiver, patience))?;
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
