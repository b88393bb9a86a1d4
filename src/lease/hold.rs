//! A reader's hold on one of an owner's entries.

use std::sync::Arc;

use super::OwnerConnection;
use crate::os::{Deadline, now, prefetch, step};
use crate::protocol::{
    Adoption, Entry, MAX_BODY, StateWord, Status, damaged, lower_hold, raise_hold,
};
use crate::wire::EntryId;
use crate::{Error, Result};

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

    /// Checks that the entry can be opened, and copies its body, not yet decoded. Nothing is spent.
    pub fn read<'a>(&self, buffer: &'a mut [u8; MAX_BODY]) -> Result<(&'a [u8], StateWord)> {
        let (entry, generation) = (self.entry()?, self.id.generation);
        let seen = entry.state.of(generation);
        match seen.status() {
            Status::Open => {}
            Status::Unknown if !entry.has_forgotten(generation) => return Err(damaged()),
            status => return Err(ended(status)),
        }
        let (body, deadline) = entry.read(generation, buffer)?;
        if now() >= deadline {
            return Err(ended(Status::Expired));
        }
        Ok((body, seen))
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
    pub fn adopt(
        middle: &OwnerConnection,
        id: EntryId,
        deadline: Deadline,
    ) -> Result<Option<Self>> {
        let Some(connection) = middle.to_earlier(id.owner, deadline)? else { return Ok(None) };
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
