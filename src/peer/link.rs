//! A reader's connection to an owner. It lasts until one of the two dies.

use std::collections::BTreeMap;
use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Arc, MutexGuard};
use std::time::Duration;

use rustix::io::Errno;

use super::directory::Directory;
use super::entry::{Holds, Table};
use super::reaper;
use super::service::Service;
use super::wire::{self, Reply, Request};
use crate::fence::Page;
use crate::manifest::{PeerId, SegmentId, WIRE_VERSION};
use crate::memory::Part;
use crate::os::patience::{SIGNAL_INTERVAL, check_signals};
use crate::os::socket::Socket;
use crate::os::{Fd, Mutex, Patience, PerProcess};
use crate::{Doing, Error, Result};

/// Even with `timeout=0`, which means "do not wait for a name", an owner gets this long to answer.
const TIME_TO_ANSWER: Duration = Duration::from_millis(500);
const MOST_PARTS: u32 = 1 << 16;

fn links() -> MutexGuard<'static, BTreeMap<PeerId, Arc<Link>>> {
    static LINKS: PerProcess<Mutex<BTreeMap<PeerId, Arc<Link>>>> = PerProcess::new();
    LINKS.get_or(Mutex::default).lock()
}

fn owner_gone() -> Error {
    error!(
        NotFound,
        "the process that shared this has exited, and its unopened tokens ended with it. Have it \
         call cudashare.wait_opened() before it exits."
    )
}

fn no_answer() -> Error {
    error!(
        Timeout,
        "the process that shared this did not answer in time. It may be stopped, or out of file \
         descriptors. The token is not spent: try again, or give a longer timeout."
    )
}

fn bad_answer() -> Error {
    error!(
        Protocol,
        "the process that shared this gave an answer that makes no sense. It is faulty."
    )
}

/// Requests and their replies, one at a time.
pub(super) struct Channel {
    pub socket: Socket,
    last_number: Mutex<u32>,
}

impl Channel {
    fn ask(&self, request: &Request, patience: Patience) -> Result<(Reply, Vec<Fd>)> {
        let patience = patience.at_least(TIME_TO_ANSWER);
        let mut number =
            patience.until(|| Ok(self.last_number.try_lock()))?.ok_or_else(no_answer)?;
        *number = number.wrapping_add(1).max(1);
        match self.socket.send(&wire::encode(*number, request), &[]) {
            Err(Errno::PIPE | Errno::CONNRESET) => return Err(owner_gone()),
            Err(Errno::AGAIN) => return Err(no_answer()),
            other => other.doing("send a request")?,
        }
        loop {
            self.socket.wait(patience.left().min(SIGNAL_INTERVAL));
            if let Some(reply) = self.reply_to(*number)? {
                return Ok(reply);
            }
            check_signals()?;
            if patience.left().is_zero() {
                return Err(no_answer());
            }
        }
    }

    fn reply_to(&self, asked: u32) -> Result<Option<(Reply, Vec<Fd>)>> {
        let message = match self.socket.receive() {
            Err(Errno::AGAIN | Errno::INTR) => return Ok(None),
            Err(Errno::CONNRESET) => return Err(owner_gone()),
            other => other.doing("receive a reply")?,
        };
        match wire::decode(&message.bytes) {
            _ if message.bytes.is_empty() && self.socket.is_closed() => Err(owner_gone()),
            // The late answer to a request that timed out.
            (number, Some(_)) if number != asked => Ok(None),
            (_, Some(Reply::Refused { why })) => {
                bail!(Protocol, "the process that shared this refused a request: {why:?}")
            }
            (_, Some(_)) if message.lost_files => Err(Errno::MFILE).doing("receive descriptors"),
            (_, Some(reply)) => Ok(Some((reply, message.files))),
            (_, None) => Err(bad_answer()),
        }
    }
}

pub struct Link {
    pub owner: PeerId,
    pub fences: Arc<Page>,
    pub(super) channel: Channel,
    pub(super) table: Table,
    pub(super) holds: Holds,
    /// Relaxed throughout: it guards no data.
    dead: AtomicBool,
}

impl Link {
    /// The link to a live owner. `NotFound` means that there is no such process.
    pub fn to(owner: PeerId, patience: Patience) -> Result<Arc<Self>> {
        let known = links().get(&owner).cloned();
        let link = known.map_or_else(|| Self::meet(owner, patience), Ok)?;
        if link.is_dead() { Err(owner_gone()) } else { Ok(link) }
    }

    #[cold]
    fn meet(owner: PeerId, patience: Patience) -> Result<Arc<Self>> {
        let (service, directory) = (Service::get()?, Directory::get()?);
        let connect = || match directory.connect(owner) {
            Err(Errno::AGAIN) => Ok(None),
            Err(Errno::NOENT | Errno::CONNREFUSED) => Err(owner_gone()),
            other => other.map(Some).doing(format_args!("connect to a socket in {directory}")),
        };
        let socket = patience.at_least(TIME_TO_ANSWER).until(connect)?.ok_or_else(no_answer)?;
        let channel = Channel { socket, last_number: Mutex::default() };
        let (reply, files) = channel.ask(&Request::Hello { version: WIRE_VERSION }, patience)?;
        let mut files = files.into_iter();
        let mut file = || files.next().ok_or_else(bad_answer);
        if !matches!(reply, Reply::Welcome { version: WIRE_VERSION, owner: id } if id == owner) {
            return Err(bad_answer());
        }
        let table = Table::open(file()?)?;
        let fences = Arc::new(Page::open(owner, file()?)?);
        let holds = Holds::open(file()?)?;
        let link = Arc::new(Self { owner, fences, channel, table, holds, dead: false.into() });
        service.watch(&link)?;
        // If another thread came first, ours holds nothing yet and may be closed.
        Ok(Arc::clone(links().entry(owner).or_insert_with(|| Arc::clone(&link))))
    }

    pub fn is_dead(&self) -> bool {
        self.dead.load(Ordering::Relaxed)
    }

    pub(super) fn owner_died(&self) {
        self.fences.fail_all();
        // The lock orders the flag before the reaper's next look.
        let links = links();
        self.dead.store(true, Ordering::Relaxed);
        drop(links);
        reaper::tidy_soon();
    }

    /// Closes the dead links that nothing uses, which may stall the process. Returns whether a
    /// dead one is still in use.
    pub(super) fn trim() -> bool {
        let mut links = links();
        let unused =
            |_: &PeerId, link: &mut Arc<Self>| link.is_dead() && Arc::strong_count(link) == 1;
        let closed: Vec<_> = links.extract_if(.., unused).collect();
        let any_left = links.values().any(|link| link.is_dead());
        drop(links);
        drop(closed);
        any_left
    }

    pub fn fetch_parts(&self, segment: SegmentId, patience: Patience) -> Result<Vec<Part>> {
        let mut parts = Vec::new();
        loop {
            let request = Request::Parts { segment, first: parts.len() as u32 };
            let (Reply::Parts { total: total @ ..=MOST_PARTS, sizes }, files) =
                self.channel.ask(&request, patience)?
            else {
                return Err(bad_answer());
            };
            if files.is_empty() || files.len() != sizes.len() {
                return Err(bad_answer());
            }
            let part = |(file, size)| Part { file, size: size as usize };
            parts.extend(files.into_iter().zip(sizes).map(part));
            if parts.len() >= total as usize {
                return Ok(parts);
            }
        }
    }

    /// Gets a dead process's fence page from this one, which shares its memory onward.
    pub(super) fn fetch_fences(&self, owner: PeerId, patience: Patience) -> Result<Page> {
        match self.channel.ask(&Request::Fences { owner }, patience)? {
            (Reply::Fences, mut files) if files.len() == 1 => Page::open(owner, files.remove(0)),
            _ => Err(bad_answer()),
        }
    }
}
