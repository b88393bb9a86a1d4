//! What a reader has of an owner: holds on its entries, and fences to wait for.

use std::sync::Arc;

use super::OwnerConnection;
use crate::cuda::{DeviceWord, Stream};
use crate::os::deadline::now;
use crate::os::trace::step;
use crate::os::{Deadline, prefetch};
use crate::protocol::fence::{FencePage, Progress};
use crate::protocol::{
    Adoption, Entry, MAX_BODY, StateWord, Status, damaged, lower_hold, raise_hold,
};
use crate::wire::{Body, EntryId, Fence, PeerId};
use crate::{Error, Kind, Result};

/// The link to an earlier owner of shared memory, or `None` if it is dead.
fn connect_if_alive(owner: PeerId, deadline: Deadline) -> Result<Option<Arc<OwnerConnection>>> {
    match OwnerConnection::to(owner, deadline) {
        Err(error) if error.kind == Kind::NotFound => Ok(None),
        other => other.map(Some),
    }
}

fn ended(status: Status) -> Error {
    match status {
        Status::Used => error!(
            NotFound,
            "this token is used up: it was already opened as many times as its `readers` allowed. \
             Share the value again, or share it with a higher `readers`."
        ),
        Status::Revoked => {
            error!(NotFound, "this token was revoked by its owner. Ask for a new one.")
        }
        Status::Expired => error!(
            NotFound,
            "this token has expired: its `ttl` ran out before this open. Share the value again, \
             with a longer `ttl` or ttl=None."
        ),
        Status::Unknown | Status::Open => error!(
            NotFound,
            "this token ended so long ago that its owner no longer knows how. Ask for a new one."
        ),
    }
}

/// Keeps an owner from freeing an entry, provided that `read` or `adopt` has confirmed it.
pub struct Hold {
    pub owner: Arc<OwnerConnection>,
    pub id: EntryId,
}

impl Hold {
    pub fn raise(connection: Arc<OwnerConnection>, id: EntryId) -> Result<Self> {
        step("the core");
        let cell = connection.holds.get(id.index)?;
        // The entry is read next, and may come while the cell does.
        connection.table.get(id.index)?.prefetch(prefetch::to_read);
        raise_hold(cell);
        step("raise the hold");
        Ok(Self { owner: connection, id })
    }

    fn entry(&self) -> Result<&Entry> {
        self.owner.table.get(self.id.index)
    }

    /// Checks that the entry can be opened, and copies its body. Nothing is spent.
    pub fn read(&self) -> Result<(Body, StateWord)> {
        let (entry, generation) = (self.entry()?, self.id.generation);
        let seen = entry.state.of(generation);
        match seen.status() {
            Status::Open => {}
            Status::Unknown if !entry.has_forgotten(generation) => return Err(damaged()),
            status => return Err(ended(status)),
        }
        let mut buffer = [0; MAX_BODY];
        let (body, deadline) = entry.read(generation, &mut buffer)?;
        if now() >= deadline {
            return Err(ended(Status::Expired));
        }
        Ok((Body::decode(body)?, seen))
    }

    /// Copies a frame's body, not yet decoded. `None` once it has left its ring.
    pub fn copy_frame<'a>(&self, buffer: &'a mut [u8; MAX_BODY]) -> Result<Option<&'a [u8]>> {
        let (entry, generation) = (self.entry()?, self.id.generation);
        let is_open = entry.state.of(generation).status() == Status::Open;
        is_open.then(|| Ok(entry.read(generation, buffer)?.0)).transpose()
    }

    /// Spends one open.
    pub fn take(&self, seen: StateWord) -> Result<()> {
        let state = &self.entry()?.state;
        if state.take(seen) { Ok(()) } else { Err(ended(state.of(self.id.generation).status())) }
    }

    /// Holds the first owner's entry for memory that came through another process, so that that
    /// one may die. `None` if the first owner is dead, and so will never reuse the memory.
    pub fn adopt(id: EntryId, deadline: Deadline) -> Result<Option<Self>> {
        let Some(connection) = connect_if_alive(id.owner, deadline)? else { return Ok(None) };
        let hold = Self::raise(connection, id)?;
        let decided = || match hold.entry()?.state.adopt(id.generation) {
            _ if hold.owner.is_dead() => Ok(Some(())),
            Adoption::Held => Ok(Some(())),
            Adoption::Undecided => Ok(None),
            Adoption::Gone => bail!(
                NotFound,
                "the process that shared this onward has died, and the first owner has taken the \
                 memory back. Ask the first owner for a new token."
            ),
        };
        match deadline.until(decided)? {
            Some(()) => Ok(Some(hold)),
            None => bail!(Timeout, "the first owner of this memory is stopped. Try again."),
        }
    }
}

impl Drop for Hold {
    fn drop(&mut self) {
        // `raise` has mapped the cell.
        let _ = self.owner.holds.get(self.id.index).map(lower_hold);
    }
}

/// A stream's wait for a fence, past all that could refuse it.
pub struct StreamWait {
    stream: Stream,
    word: DeviceWord,
    value: u64,
}

impl StreamWait {
    pub fn enqueue(self) -> Result<()> {
        self.stream.wait_word(&self.stream.gpu.enter()?, self.word, self.value)
    }
}

/// A fence of another process.
#[derive(Clone)]
pub struct PeerFence {
    pub owner: PeerId,
    pub fence: Fence,
    pub page: Arc<FencePage>,
    /// `None` if that process was dead before we met it. Dropped after the page, so that closing
    /// the link, in the background, is what unregisters it.
    connection: Option<Arc<OwnerConnection>>,
}

impl PeerFence {
    pub fn new(connection: &Arc<OwnerConnection>, fence: Fence) -> Self {
        Self {
            owner: connection.id,
            fence,
            page: Arc::clone(&connection.fences),
            connection: Some(Arc::clone(connection)),
        }
    }

    /// A fence of an earlier owner, which reached us through `middle`.
    pub fn inherit(
        middle: &OwnerConnection,
        owner: PeerId,
        fence: Fence,
        deadline: Deadline,
    ) -> Result<Self> {
        if let Some(connection) = connect_if_alive(owner, deadline)? {
            return Ok(Self::new(&connection, fence));
        }
        Ok(Self {
            owner,
            fence,
            page: Arc::new(middle.fetch_fences(owner, deadline)?),
            connection: None,
        })
    }

    /// What puts the stream's later work behind the fence, unless the work has finished.
    pub fn wait_on(&self, stream: Stream) -> Result<Option<StreamWait>> {
        let wait = |word| StreamWait { stream, word, value: self.fence.value };
        (!self.is_finished()?)
            .then(|| self.page.locate(stream.gpu, self.fence).map(wait))
            .transpose()
    }

    /// Enqueues that wait. The stream is not capturing a graph.
    pub fn precede(&self, stream: Stream) -> Result<()> {
        self.wait_on(stream)?.map_or(Ok(()), StreamWait::enqueue)
    }

    /// Whether the work has finished. `PeerDied` if it never will.
    pub fn is_finished(&self) -> Result<bool> {
        let dead = self.connection.as_ref().is_none_or(|connection| connection.is_dead());
        match self.page.progress(self.fence) {
            Progress::Finished => Ok(true),
            Progress::Pending if !dead => Ok(false),
            _ => bail!(
                PeerDied,
                "the process that shared this value died, or its GPU work faulted, before the \
                 value was finished. Its contents are incomplete: discard it."
            ),
        }
    }
}
