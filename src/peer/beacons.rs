//! Signs of life that outlast a cleaning of the directory, also while their process is stopped.
//!
//! A beacon is a shared lock on one byte of the directory itself, and on one of its parent, since
//! the directory may be removed too. The kernel ends both at a death. One that is lit proves a
//! life, but one that is not proves nothing: an earlier release lights none.

use std::collections::BTreeSet;
use std::ops::Range;
use std::os::unix::ffi::OsStrExt;
use std::path::{Path, PathBuf};

use rustix::fs::{self, Mode, OFlags};

use crate::os::{Fd, Lock, Mutex, locks};

/// A hash of what it is about, and a number within that.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub struct Beacon(u32, u32);

impl Beacon {
    pub fn new(subject: &str, number: u32) -> Self {
        Self(crc32fast::hash(subject.as_bytes()), number)
    }
}

/// A directory that bears locks.
struct Mast {
    path: PathBuf,
    /// Keeps the beacons of sibling directories apart on their parent.
    salt: u32,
    /// `None` where this user may not read it.
    file: Option<Fd>,
}

impl Mast {
    fn byte(&self, Beacon(subject, number): Beacon) -> u64 {
        u64::from((subject ^ self.salt) >> 2) << 32 | u64::from(number)
    }

    fn set(&self, beacon: Beacon, lock: Lock) {
        let _ = self.file.as_ref().map(|file| locks::set(file, lock, self.byte(beacon)));
    }

    fn has(&self, bytes: Range<u64>) -> bool {
        self.file.as_ref().is_some_and(|file| locks::find(file, bytes).is_some())
    }

    /// Opens what is at the path, unless that is open already. Returns whether it did.
    fn renew(&mut self) -> bool {
        let inode = |status: fs::Stat| (status.st_dev, status.st_ino);
        let ours = self.file.as_ref().and_then(|file| fs::fstat(file).ok()).map(inode);
        let flags = OFlags::DIRECTORY | OFlags::CLOEXEC;
        let is_new = fs::stat(&self.path).is_ok_and(|listed| Some(inode(listed)) != ours);
        let open = || Fd::open(|| fs::open(&self.path, flags, Mode::empty())).ok();
        is_new.then(open).flatten().map(|file| self.file = Some(file)).is_some()
    }
}

/// The masts, and this process's beacons on them.
pub struct Beacons(Mutex<(Vec<Mast>, BTreeSet<Beacon>)>);

impl Beacons {
    /// The path has no symbolic link in it.
    pub fn new(directory: &Path) -> Self {
        let name = directory.file_name().map_or(0, |name| crc32fast::hash(name.as_bytes()));
        let masts = directory.ancestors().zip([0, name]);
        let masts = masts.map(|(path, salt)| Mast { path: path.into(), salt, file: None });
        Self(Mutex::new((masts.collect(), BTreeSet::new())))
    }

    /// Moves the beacons to a directory that was made anew.
    pub fn renew(&self) {
        let (masts, lit) = &mut *self.0.lock();
        for mast in masts {
            if mast.renew() {
                lit.iter().for_each(|&beacon| mast.set(beacon, Lock::Shared));
            }
        }
    }

    pub fn set(&self, beacon: Beacon, on: bool) {
        let (masts, lit) = &mut *self.0.lock();
        if if on { lit.insert(beacon) } else { lit.remove(&beacon) } {
            let lock = if on { Lock::Shared } else { Lock::None };
            masts.iter().for_each(|mast| mast.set(beacon, lock));
        }
    }

    pub fn is_lit(&self, beacon: Beacon) -> bool {
        let (masts, lit) = &*self.0.lock();
        lit.contains(&beacon) || masts.iter().any(|m| m.has(m.byte(beacon)..m.byte(beacon) + 1))
    }

    /// Whether another process has one of these two's subject with a third number.
    pub fn has_rival(&self, one: Beacon, other: Beacon) -> bool {
        self.0.lock().0.iter().any(|mast| {
            let [first, low, high] =
                [Beacon(one.0, 0), one.min(other), one.max(other)].map(|b| mast.byte(b));
            [first..low, low + 1..high, high + 1..first + (1 << 32)]
                .into_iter()
                .any(|gap| mast.has(gap))
        })
    }
}
