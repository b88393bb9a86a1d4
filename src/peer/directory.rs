//! The directory in which processes meet. Its permissions are the access control.
//!
//! It holds sockets, and a symbolic link for each name. Neither needs a data page, so a full
//! `/dev/shm` does not matter to them.

use std::collections::BTreeSet;
use std::fmt;
use std::fs::{self, DirBuilder, Permissions};
use std::io::ErrorKind;
use std::os::fd::{AsFd, AsRawFd};
use std::os::unix::fs::{DirBuilderExt, MetadataExt, PermissionsExt};
use std::path::{Path, PathBuf};
use std::time::{Duration, Instant};

use rustix::fs::{FlockOperation, Mode, OFlags, flock};
use rustix::io::Errno;

use crate::memory::own_id;
use crate::os::{Fd, Mutex, PerProcess, Socket, exit};
use crate::wire::PeerId;
use crate::{Doing, Result};

const MAX_SOCKET_PATH: usize = 107;
/// The kinds of socket: an owner's, and that of a reader who waits for writers to appear.
pub const PEER: &str = "peer";
pub const FOLLOWER: &str = "follower";
/// The kinds of link that a published name has: its publisher's, and those of who waited for it.
pub const VALUE: &str = "value";
pub const SEEN: &str = "seen";
const DRAFT: &str = "draft-";
/// Others leave a dead publisher's link this long after its last change, so that a successor can
/// continue its versions.
const LINK_LIFE: Duration = Duration::from_secs(600);

static DIRECTORY: PerProcess<Directory> = PerProcess::new();

/// Unlocks explicitly, since a child forked at the wrong moment may have a copy of the descriptor.
struct DirectoryLock(Fd);

impl Drop for DirectoryLock {
    fn drop(&mut self) {
        let _ = flock(&self.0, FlockOperation::Unlock);
    }
}

pub struct Directory {
    path: PathBuf,
    drafting: Mutex<()>,
    /// The links that this process removes when it exits.
    own_links: Mutex<BTreeSet<String>>,
}

impl fmt::Display for Directory {
    fn fmt(&self, out: &mut fmt::Formatter) -> fmt::Result {
        write!(out, "{:?}", self.path)
    }
}

impl Directory {
    /// `$CUDASHARE_DIR`, or `/dev/shm/cudashare-<uid>`. It is made if it is missing.
    pub fn get() -> Result<&'static Self> {
        DIRECTORY.get_or_try(|| {
            let uid = rustix::process::geteuid().as_raw();
            let chosen = std::env::var_os("CUDASHARE_DIR").filter(|path| !path.is_empty());
            let path = chosen.clone().unwrap_or_else(|| format!("/dev/shm/cudashare-{uid}").into());
            let path = std::path::absolute(path).doing("find the working directory")?;
            let made = DirBuilder::new().recursive(true).mode(0o700).create(&path);
            made.doing(format_args!("make the directory {path:?} (CUDASHARE_DIR)"))?;
            let found = fs::symlink_metadata(&path).doing(format_args!("look at {path:?}"))?;
            let private = found.is_dir() && found.uid() == uid && found.mode() & 0o077 == 0;
            if chosen.is_none() && !private {
                bail!(
                    Resource,
                    "the default directory {path:?} is not this user's private directory (its \
                     owner is uid {}, its mode {:o}), so others could reach shared memory through \
                     it. Remove it, or choose a directory with CUDASHARE_DIR.",
                    found.uid(),
                    found.mode() & 0o7777
                );
            }
            Ok(Self { path, drafting: Mutex::default(), own_links: Mutex::default() })
        })
    }

    pub fn path(&self) -> &Path {
        &self.path
    }

    /// The same through every mount of this directory.
    pub fn identity(&self) -> u32 {
        let ids = fs::metadata(&self.path).map_or([0, 0], |found| [found.dev(), found.ino()]);
        crc32fast::hash(ids.map(u64::to_le_bytes).as_flattened())
    }

    fn open(&self) -> Result<Fd, Errno> {
        let flags = OFlags::DIRECTORY | OFlags::CLOEXEC;
        Fd::open(|| rustix::fs::open(&self.path, flags, Mode::empty()))
    }

    /// Reaches a socket through a descriptor where its path is too long for an address.
    fn at(&self, name: &str, open: fn(&Path) -> Result<Socket, Errno>) -> Result<Socket, Errno> {
        let path = self.path.join(name);
        if path.as_os_str().len() <= MAX_SOCKET_PATH {
            return open(&path);
        }
        let directory = self.open()?;
        open(format!("/proc/self/fd/{}/{name}", directory.as_fd().as_raw_fd()).as_ref())
    }

    /// The socket gets its name once it listens, so one that refuses a connection is dead.
    pub fn listen(&self, kind: &str, id: PeerId) -> Result<Socket> {
        let draft = format!("{DRAFT}{kind}-{id}");
        let listen = || -> std::io::Result<Socket> {
            let socket = self.at(&draft, Socket::listen)?;
            fs::set_permissions(self.path.join(&draft), Permissions::from_mode(0o666))?;
            fs::rename(self.path.join(&draft), self.path.join(format!("{kind}-{id}")))?;
            Ok(socket)
        };
        if kind == PEER {
            exit::register(remove_own_files);
        }
        listen().doing(format_args!("make a socket in {self}"))
    }

    pub fn connect(&self, kind: &str, id: impl fmt::Display) -> Result<Socket, Errno> {
        self.at(&format!("{kind}-{id}"), Socket::connect)
    }

    pub fn is_dead(&self, id: impl fmt::Display) -> bool {
        matches!(self.connect(PEER, id), Err(Errno::NOENT | Errno::CONNREFUSED))
    }

    /// Serialises the removal of dead processes' links. It is held for microseconds.
    fn lock(&self) -> Result<DirectoryLock> {
        let (directory, start) = (self.open().doing(format_args!("open {self}"))?, Instant::now());
        loop {
            match flock(&directory, FlockOperation::NonBlockingLockExclusive) {
                Err(Errno::AGAIN) if start.elapsed() > Duration::from_secs(1) => {
                    bail!(Timeout, "a stopped process holds the lock on {self}. Resume or end it.")
                }
                Err(Errno::AGAIN) => std::thread::sleep(Duration::from_millis(1)),
                other => break other.doing(format_args!("lock {self}"))?,
            }
        }
        Ok(DirectoryLock(directory))
    }

    /// The process that made a link, and its text.
    pub fn read_owned_link(&self, link: &str) -> Result<Option<(PeerId, String)>> {
        let target = match fs::read_link(self.path.join(link)) {
            Err(error) if matches!(error.kind(), ErrorKind::NotFound | ErrorKind::InvalidInput) => {
                return Ok(None);
            }
            other => other.doing(format_args!("read a name in {self}"))?,
        };
        let words = target.to_str().and_then(|target| target.split_once(' '));
        Ok(words.and_then(|(id, text)| Some((PeerId::parse(id)?, text.into()))))
    }

    /// What follows the dash in the names of the files of one kind.
    pub fn list(&self, kind: &str) -> Result<Vec<String>> {
        let files = fs::read_dir(&self.path).doing(format_args!("list {self}"))?.flatten();
        let id = |name: String| Some(name.strip_prefix(kind)?.strip_prefix('-')?.to_owned());
        Ok(files.filter_map(|file| id(file.file_name().into_string().ok()?)).collect())
    }

    /// Whether the link is there and its process dead. Under the lock, that cannot change.
    fn link_is_dead(&self, link: &str) -> bool {
        let Ok(seen) = fs::read_link(self.path.join(link)) else { return false };
        let owner = seen.to_str().and_then(|target| target.split_once(' '));
        owner.is_none_or(|(id, _)| PeerId::parse(id).is_none() || self.is_dead(id))
            // Its owner may have removed it, and another made it anew, before that owner exited.
            && fs::read_link(self.path.join(link)).is_ok_and(|now| now == seen)
    }

    fn make_link(&self, link: &str, text: &str) -> std::io::Result<()> {
        std::os::unix::fs::symlink(format!("{} {text}", own_id()), self.path.join(link))
    }

    /// Changes a link of ours in one step.
    pub fn replace_link(&self, link: &str, text: &str) -> Result<()> {
        let (_only_draft, draft) = (self.drafting.lock(), format!("{DRAFT}{}", own_id()));
        let rename = |()| fs::rename(self.path.join(&draft), self.path.join(link));
        let replaced = self.make_link(&draft, text).and_then(rename);
        replaced
            .inspect_err(|_| self.remove(&draft))
            .doing(format_args!("replace a name in {self}"))
    }

    /// Makes a link that carries `text`, unless a live process has it. Returns whether it did.
    pub fn claim_link(&self, link: &str, text: &str) -> Result<bool> {
        let create = || match self.make_link(link, text) {
            Err(error) if error.kind() == ErrorKind::AlreadyExists => Ok(false),
            other => other.map(|()| true).doing(format_args!("make a name in {self}")),
        };
        if create()? {
            return Ok(true);
        }
        let _lock = self.lock()?;
        if self.link_is_dead(link) {
            return self.replace_link(link, text).map(|()| true);
        }
        create()
    }

    /// For a link of ours. It takes effect once this process listens.
    pub fn remove_at_exit(&self, link: &str) {
        self.own_links.lock().insert(link.into());
    }

    pub fn remove(&self, name: &str) {
        self.own_links.lock().remove(name);
        let _ = fs::remove_file(self.path.join(name));
    }

    /// Removes what dead processes left behind. None of it blocks anyone.
    pub fn remove_leftovers(&self) {
        for file in fs::read_dir(&self.path).into_iter().flatten().flatten() {
            let Ok(name) = file.file_name().into_string() else { continue };
            let Some((kind, id)) = name.rsplit_once('-').filter(|(_, id)| id.len() == 32) else {
                continue;
            };
            let age = file.metadata().ok().and_then(|found| found.modified().ok()?.elapsed().ok());
            let old = age.is_some_and(|age| age > LINK_LIFE);
            let ends_with_it = kind == PEER || kind.starts_with(SEEN);
            if (ends_with_it || old && name.starts_with(DRAFT)) && self.is_dead(id) {
                self.remove(&name);
            } else if old
                && matches!(kind, VALUE | "channel")
                && self.link_is_dead(&name)
                && let Ok(_lock) = self.lock()
                && self.link_is_dead(&name)
            {
                self.remove(&name);
            }
        }
    }
}

/// The socket goes last, since others take a process without one for dead.
extern "C" fn remove_own_files() {
    let Some(directory) = DIRECTORY.get() else { return exit::close_gates() };
    directory.own_links.lock().retain(|link| fs::remove_file(directory.path.join(link)).is_err());
    exit::close_gates();
    directory.remove(&format!("{PEER}-{}", own_id()));
}
