//! A reader's connection to an owner. It lasts until one of the two dies.

use std::collections::BTreeMap;
use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Arc, MutexGuard};

use super::entry::{Holds, Table};
use super::line::{Line, bad_answer, owner_gone};
use super::reaper;
use super::service::Service;
use super::wire::{Reply, Request};
use crate::Result;
use crate::fence::Page;
use crate::manifest::{PeerId, SegmentId, WIRE_VERSION};
use crate::memory::{Part, own_id};
use crate::os::{Mutex, Patience, PerProcess};

const MOST_PARTS: u32 = 1 << 16;

fn links() -> MutexGuard<'static, BTreeMap<PeerId, Arc<Link>>> {
    static LINKS: PerProcess<Mutex<BTreeMap<PeerId, Arc<Link>>>> = PerProcess::new();
    LINKS.get_or(Mutex::default).lock()
}

pub struct Link {
    pub owner: PeerId,
    pub fences: Arc<Page>,
    pub(super) line: Line,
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
        let (service, line) = (Service::get()?, Line::to(owner, patience)?);
        // A reader needs a socket only for `ls`, and the directory may be read-only for it.
        let _ = service.listen();
        let hello = Request::Hello { version: WIRE_VERSION, reader: Some(own_id()) };
        let (reply, files) = line.ask(&hello, &[], patience)?;
        let mut files = files.into_iter();
        let mut file = || files.next().ok_or_else(bad_answer);
        if !matches!(reply, Reply::Welcome { version: WIRE_VERSION, owner: id } if id == owner) {
            return Err(bad_answer());
        }
        let table = Table::open(file()?)?;
        let fences = Arc::new(Page::open(owner, file()?)?);
        let holds = Holds::open(file()?)?;
        let link = Arc::new(Self { owner, fences, line, table, holds, dead: false.into() });
        service.watch_owner(&link)?;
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
                self.line.ask(&request, &[], patience)?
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
        match self.line.ask(&Request::Fences { owner }, &[], patience)? {
            (Reply::Fences, mut files) if files.len() == 1 => Page::open(owner, files.remove(0)),
            _ => Err(bad_answer()),
        }
    }
}
