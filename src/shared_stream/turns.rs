//! A stream's file, and the locks on it. The kernel drops those of a process that dies.
//!
//! The file cannot be sealed, so it is only ever touched through system calls, which fail where
//! an access to a shortened mapping would raise `SIGBUS`.

use std::os::unix::fs::MetadataExt;
use std::sync::atomic::{AtomicU64, Ordering};

use rustix::fs::{self, FallocateFlags, Mode, OFlags};
use rustix::io::{Errno, pread, pwrite};

use crate::os::{Deadline, Fd, Lock, Mmap, SIGNAL_INTERVAL, check_signals, futex, locks, now};
use crate::peer::{Beacon, Directory, upkeep};
use crate::wire::Name;
use crate::{Doing, Result};

const KIND: &str = "stream";
pub const SIZE: usize = 8192;
/// Every member has a shared lock on this byte, and the one whose turn it is has the next alone.
const MEMBERS: u64 = 0;
const TURN: u64 = 1;
/// One that waits has a shared lock at this offset plus its time of arrival.
const QUEUE: u64 = 2;

/// An attempt to take the turn.
type Take<'a> = &'a dyn Fn() -> Result<bool>;

pub struct Turns {
    directory: &'static Directory,
    name: String,
    file: Fd,
    /// Its first word changes whenever a turn ends, and is the futex of those that wait.
    map: Mmap,
    /// Whoever queued before this has let a turn go by, and is taken to be stopped.
    ignored: AtomicU64,
    /// It is of this file, among all that the stream has had.
    beacon: Beacon,
    /// That of an earlier file on which this process has seen every block out, or else its own.
    settled: Beacon,
}

fn open(directory: &Directory, name: &str, more: OFlags) -> Result<Fd, Errno> {
    let flags = OFlags::RDWR | OFlags::CLOEXEC | OFlags::NOFOLLOW | OFlags::NONBLOCK | more;
    Fd::open(|| fs::open(directory.path().join(name), flags, Mode::from_raw_mode(0o666)))
}

fn is_listed(directory: &Directory, name: &str, file: &Fd) -> bool {
    let listed = std::fs::symlink_metadata(directory.path().join(name));
    listed.is_ok_and(|listed| fs::fstat(file).is_ok_and(|ours| ours.st_ino == listed.ino()))
}

/// Removes the file if it has no other member. One who has just opened it then starts again.
fn remove_if_unused(directory: &Directory, name: &str, file: &Fd) {
    if locks::set(file, Lock::Alone, MEMBERS) == Ok(true) && is_listed(directory, name, file) {
        directory.remove(name);
    }
    let _ = locks::set(file, Lock::None, MEMBERS);
}

/// Removes the files whose members have all died.
pub fn remove_leftovers(directory: &Directory) {
    for hash in directory.list(KIND).unwrap_or_default() {
        let name = format!("{KIND}-{hash}");
        let _ =
            open(directory, &name, OFlags::empty()).map(|f| remove_if_unused(directory, &name, &f));
    }
}

impl Turns {
    pub fn join(name: &Name, deadline: Deadline) -> Result<Self> {
        let (directory, name) = (upkeep::start()?, name.file(KIND));
        let attempt = || -> Result<Option<(Fd, Fd)>, Errno> {
            let file = match open(directory, &name, OFlags::CREATE | OFlags::EXCL) {
                Ok(file) => fs::fchmod(&file, Mode::from_raw_mode(0o666)).map(|()| file)?,
                Err(Errno::EXIST) => match open(directory, &name, OFlags::empty()) {
                    Err(Errno::NOENT) => return Ok(None),
                    other => other?,
                },
                Err(cause) => return Err(cause),
            };
            let joined = locks::set(&file, Lock::Shared, MEMBERS)?;
            // A mapping keeps its descriptor's locks, so it gets one that has none.
            let unlocked = open(directory, &name, OFlags::empty())?;
            Ok((joined && is_listed(directory, &name, &file)).then_some((file, unlocked)))
        };
        let doing = format!("open a stream's file in {directory}");
        let attempt = || directory.making(|| Ok(attempt()?)).doing(&doing);
        let Some((file, unlocked)) = deadline.until(attempt)? else {
            bail!(Timeout, "a stopped process is removing this stream's file. Resume or end it.");
        };
        match fs::fallocate(&file, FallocateFlags::empty(), 0, SIZE as u64) {
            Err(Errno::OPNOTSUPP) => fs::ftruncate(&file, SIZE as u64),
            other => other,
        }
        .doing(&doing)?;
        let map = Mmap::unchecked(&unlocked, 0, 4, true)?.not_inherited()?;
        let beacon = Beacon::new(&name, fs::fstat(&file).doing(&doing)?.st_ino as u32);
        Ok(Self { directory, name, file, map, ignored: QUEUE.into(), beacon, settled: beacon })
    }

    /// A member that is stopped keeps its beacon lit on that file, though its work has finished.
    pub fn after(mut self, settled: &Self) -> Self {
        self.settled = settled.beacon;
        self
    }

    /// Whether a cleaning has removed the file, so that those who join now get another.
    pub fn is_removed(&self) -> bool {
        !is_listed(self.directory, &self.name, &self.file)
    }

    /// Says whether this process has a block on this file that is open or unfinished.
    pub fn set_busy(&self, is_busy: bool) {
        self.directory.beacons.set(self.beacon, is_busy);
    }

    /// Whether a process has such a block on another file of the stream.
    pub fn is_busy_elsewhere(&self) -> bool {
        self.directory.beacons.has_rival(self.beacon, self.settled)
    }

    /// What lies beyond the file's end reads as it was.
    pub fn read(&self, offset: usize, bytes: &mut [u8]) -> Result<()> {
        pread(&self.file, bytes, offset as u64).map(drop).doing("read a stream's file")
    }

    pub fn write(&self, offset: usize, bytes: &[u8]) -> Result<()> {
        pwrite(&self.file, bytes, offset as u64).map(drop).doing("write a stream's file")
    }

    /// Takes the turn if no other process has it. Threads must exclude each other themselves.
    pub fn try_take(&self) -> Result<bool> {
        locks::set(&self.file, Lock::Alone, TURN).doing("lock a stream's file")
    }

    /// Calls `take` whenever the turn may be free and no one has waited longer, until it succeeds.
    /// False at the deadline.
    pub fn wait(&self, deadline: Deadline, take: Take) -> Result<bool> {
        let place = QUEUE + now();
        let taken = self.wait_at(place, deadline, take);
        let _ = locks::set(&self.file, Lock::None, place);
        taken
    }

    fn wait_at(&self, place: u64, deadline: Deadline, take: Take) -> Result<bool> {
        let (mut before, mut checked) = (None, now());
        loop {
            let mut word = [0; 4];
            self.read(0, &mut word)?;
            let (stalled, last) = (before == Some(word), deadline.left().is_zero());
            // Relaxed: it only decides who goes first.
            let ahead = locks::find(&self.file, self.ignored.load(Ordering::Relaxed)..place);
            if (ahead.is_none() || stalled || last) && take()? {
                let passed_over = ahead.filter(|_| stalled);
                passed_over.inspect(|&at| self.ignored.store(at + 1, Ordering::Relaxed));
                return Ok(true);
            } else if last {
                return Ok(false);
            } else if stalled || now() - checked >= SIGNAL_INTERVAL.as_nanos() as u64 {
                check_signals()?;
                checked = now();
            }
            if before.replace(word).is_none() {
                let _ = locks::set(&self.file, Lock::Shared, place);
            }
            // A death ends a turn with no wake-up, hence the short sleeps.
            let time = deadline.left().min(SIGNAL_INTERVAL);
            futex::wait(&self.map.cells()[0], u32::from_ne_bytes(word), time);
        }
    }

    /// Ends the turn. `release` lets this process's other threads take it.
    pub fn give(&self, release: impl FnOnce()) {
        let _ = locks::set(&self.file, Lock::None, TURN);
        release();
        let _ = self.write(0, &(now() as u32).to_ne_bytes());
        futex::wake_all(&self.map.cells()[0]);
    }

    pub fn leave(&self) {
        remove_if_unused(self.directory, &self.name, &self.file);
    }
}

impl Drop for Turns {
    fn drop(&mut self) {
        self.leave();
    }
}
