//! Wakes the threads that wait for a link to change.
//!
//! One thread reads inotify for the whole process, so a publisher of any release wakes them. It
//! ends when no one has watched for a second, since a user has only 128 instances by default.
//! Where there is none to be had, the waiting threads look for themselves.

use std::mem::MaybeUninit;
use std::os::unix::fs::MetadataExt;
use std::path::Path;
use std::sync::atomic::{AtomicU32, Ordering};
use std::sync::{Arc, Weak};
use std::time::Duration;

use rustix::event::{PollFd, PollFlags, Timespec, poll};
use rustix::fs::inotify::{self, CreateFlags, WatchFlags};
use rustix::io::Errno;

use super::Directory;
use crate::Result;
use crate::os::{Deadline, Fd, Global, SIGNAL_INTERVAL, check_signals, futex, thread};

/// How often the directory is checked to be the same. Its removal has no event while it is open.
const INTERVAL: Duration = Duration::from_secs(1);
const WITHOUT_INOTIFY: Duration = Duration::from_millis(5);

#[derive(Default)]
struct Watchers {
    all: Vec<Weak<WatchedLink>>,
    has_thread: bool,
    /// A change from now on will be told.
    hears: bool,
}

static WATCHERS: Global<Watchers> = Global::new();

struct WatchedLink {
    link: String,
    /// Relaxed throughout: what changed is read from the directory, or under a lock.
    changes: AtomicU32,
}

impl WatchedLink {
    fn wake(&self) {
        self.changes.fetch_add(1, Ordering::Relaxed);
        futex::wake_all(&self.changes);
    }
}

pub struct LinkWatch(Arc<WatchedLink>);

/// Taken before a look at the link, so that a change after the look ends the sleep.
#[derive(Clone, Copy)]
pub struct BeforeLook {
    changes: u32,
    next_look: Deadline,
}

impl LinkWatch {
    pub fn new(directory: &'static Directory, link: String) -> Self {
        let watched = Arc::new(WatchedLink { link, changes: AtomicU32::new(0) });
        let mut watchers = WATCHERS.lock();
        watchers.all.retain(|other| other.strong_count() > 0);
        watchers.all.push(Arc::downgrade(&watched));
        watchers.has_thread = watchers.has_thread
            || thread::spawn("cudashare-watch", || run(directory.path())).is_ok();
        Self(watched)
    }

    /// Like [`Deadline::until`], for what can only come true when the link changes.
    pub fn until<T>(
        directory: &'static Directory,
        link: &str,
        deadline: Deadline,
        mut ready: impl FnMut() -> Result<Option<T>>,
    ) -> Result<Option<T>> {
        let mut watch: Option<Self> = None;
        loop {
            let before = watch.as_ref().map(Self::before_look);
            match ready()? {
                None if !deadline.left().is_zero() => {}
                outcome => return Ok(outcome),
            }
            let watch = watch.get_or_insert_with(|| Self::new(directory, link.into()));
            while before
                .is_some_and(|before| watch.sleep(before, deadline.left().min(SIGNAL_INTERVAL)))
                && !deadline.left().is_zero()
            {
                check_signals()?;
            }
            check_signals()?;
        }
    }

    pub fn before_look(&self) -> BeforeLook {
        let changes = self.0.changes.load(Ordering::Relaxed);
        let hears = WATCHERS.lock().hears;
        // A file system may take a watch, and tell of no change.
        let next_look = Deadline::after(if hears { INTERVAL } else { WITHOUT_INOTIFY });
        BeforeLook { changes, next_look }
    }

    /// Sleeps for at most that long. Returns whether there is still no reason to look again.
    pub fn sleep(&self, BeforeLook { changes, next_look }: BeforeLook, most: Duration) -> bool {
        futex::wait(&self.0.changes, changes, most.min(next_look.left()));
        self.0.changes.load(Ordering::Relaxed) == changes && !next_look.left().is_zero()
    }

    pub fn wake(&self) {
        self.0.wake();
    }
}

fn wake(chosen: impl Fn(&str) -> bool) {
    let watchers = WATCHERS.lock();
    watchers
        .all
        .iter()
        .filter_map(Weak::upgrade)
        .filter(|it| chosen(&it.link))
        .for_each(|it| it.wake());
}

fn set_hears(hears: bool) {
    if std::mem::replace(&mut WATCHERS.lock().hears, hears) != hears {
        wake(|_| true);
    }
}

/// The descriptor, and the inode that it watches.
fn subscribe(path: &Path) -> Option<(Fd, u64)> {
    let inode = std::fs::metadata(path).ok()?.ino();
    let changes = Fd::open(|| inotify::init(CreateFlags::CLOEXEC | CreateFlags::NONBLOCK)).ok()?;
    inotify::add_watch(&changes, path, WatchFlags::CREATE | WatchFlags::MOVED_TO).ok()?;
    Some((changes, inode))
}

/// Passes changes on for one interval. False if some may have been missed.
fn relay(changes: &Fd) -> bool {
    let (end, mut buffer) = (Deadline::after(INTERVAL), [MaybeUninit::uninit(); 4096]);
    let mut events = inotify::Reader::new(changes, &mut buffer);
    while !end.left().is_zero() {
        match events.next().map(|event| event.file_name().map(|name| name.to_owned())) {
            Ok(Some(name)) => wake(|link| link.as_bytes() == name.to_bytes()),
            Err(Errno::AGAIN) => {
                let left = Timespec::try_from(end.left()).ok();
                let _ = poll(&mut [PollFd::new(changes, PollFlags::IN)], left.as_ref());
            }
            _ => return false,
        }
    }
    true
}

fn run(path: &Path) {
    let mut subscription = None;
    loop {
        subscription = subscription.or_else(|| subscribe(path));
        set_hears(subscription.is_some());
        let is_sound = |(changes, inode): &(Fd, u64)| {
            relay(changes) && std::fs::metadata(path).is_ok_and(|found| found.ino() == *inode)
        };
        match subscription.as_ref().map(is_sound) {
            Some(true) => {}
            Some(false) => {
                set_hears(false);
                subscription = None;
            }
            None => std::thread::sleep(INTERVAL),
        }
        let mut watchers = WATCHERS.lock();
        // A watch that came and went is still listed, so a loop of short waits keeps the thread.
        let is_unused = watchers.all.is_empty();
        watchers.all.retain(|watched| watched.strong_count() > 0);
        if is_unused {
            return *watchers = Watchers::default();
        }
    }
}
