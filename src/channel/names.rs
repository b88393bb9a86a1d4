//! Channels in the directory: a link for each writer, and a socket for each reader that waits for
//! one. A new writer knocks on those sockets, so no reader polls, and none misses a first frame.

use std::collections::BTreeSet;
use std::time::Duration;

use rustix::io::Errno;

use crate::Result;
use crate::memory::random_id;
use crate::os::{Deadline, Global, Socket, now};
use crate::peer::{Directory, FOLLOWER};
use crate::wire::{Name, PeerId};

const KIND: &str = "channel";
/// How long a new writer waits for the followers, and for one that failed to answer before.
const TIME_TO_JOIN: Duration = Duration::from_millis(250);
const TIME_TO_JOIN_AGAIN: Duration = Duration::from_millis(10);

/// One writer, for good: its process, and its number there.
pub type WriterId = (PeerId, u64);

pub fn claim(name: &Name, number: u64) -> Result<()> {
    let directory = Directory::get()?;
    if !directory.claim_link(&name.file(KIND), &format!("{number} {}", name.as_str()))? {
        bail!(
            NameTaken,
            "the channel {name} has a live writer in {directory}. Close that one, end its \
             process, or choose another name."
        );
    }
    Ok(())
}

pub fn give_up(name: &Name) {
    let _ = Directory::get().map(|directory| directory.remove(&name.file(KIND)));
}

fn read(link: &str) -> Result<Option<(Name, WriterId)>> {
    Ok(Directory::get()?.read_owned_link(link)?.and_then(|(owner, text)| {
        let (number, name) = text.split_once(' ')?;
        let name = Name::parse(name.as_bytes()).ok().filter(|name| name.file(KIND) == link)?;
        Some((name, (owner, number.parse().ok()?)))
    }))
}

/// The writer that has the name, which may be dead.
pub fn find(name: &Name) -> Result<Option<(Name, WriterId)>> {
    read(&name.file(KIND))
}

pub fn all() -> Result<Vec<(Name, WriterId)>> {
    let hashes = Directory::get()?.list(KIND)?;
    hashes.iter().filter_map(|hash| read(&format!("{KIND}-{hash}")).transpose()).collect()
}

/// Has every follower look at the directory, and waits a little until they have.
pub fn knock() -> Result<()> {
    static SILENT: Global<BTreeSet<String>> = Global::new();
    let (directory, mut knocks) = (Directory::get()?, Vec::new());
    for id in directory.list(FOLLOWER)? {
        match directory.connect(FOLLOWER, &id) {
            Ok(socket) => knocks.push((id, socket)),
            Err(Errno::CONNREFUSED) => directory.remove(&format!("{FOLLOWER}-{id}")),
            Err(_) => {}
        }
    }
    let (start, before) = (now(), SILENT.lock().clone());
    knocks.retain(|(id, socket)| {
        let time = if before.contains(id) { TIME_TO_JOIN_AGAIN } else { TIME_TO_JOIN };
        socket.wait(Deadline { at: start + time.as_nanos() as u64 }.left());
        !socket.is_closed()
    });
    *SILENT.lock() = knocks.into_iter().map(|(id, _)| id).collect();
    Ok(())
}

/// A reader's socket for knocks.
pub struct Follower {
    id: PeerId,
    socket: Socket,
}

impl Follower {
    pub fn listen() -> Result<Self> {
        let id = random_id();
        Ok(Self { id, socket: Directory::get()?.listen(FOLLOWER, id)? })
    }

    /// Sleeps until a knock, `stop` or the timeout. Dropping the knocks lets their writers go on.
    pub fn knocks(&self, timeout: Duration) -> Result<Vec<Socket>, Errno> {
        self.socket.wait(timeout);
        let mut knocks = Vec::new();
        loop {
            match self.socket.accept() {
                Ok(knock) => knocks.push(knock),
                Err(cause) if cause != Errno::AGAIN && knocks.is_empty() => return Err(cause),
                Err(_) => return Ok(knocks),
            }
        }
    }

    pub fn stop(&self) {
        let _ = Directory::get().map(|d| d.remove(&format!("{FOLLOWER}-{}", self.id)));
        self.socket.hang_up();
    }
}

impl Drop for Follower {
    fn drop(&mut self) {
        self.stop();
    }
}
