//! The owner's private record of its entries. Peers can write the table, so this is what counts.

use std::collections::{BTreeMap, VecDeque};
use std::sync::Arc;
use std::time::Duration;

use crate::Result;
use crate::lease::{KeepAlive, Kept};
use crate::memory::own_id;
use crate::os::{now, prefetch};
use crate::protocol::{
    EntryState, FencePage, Holds, MAX_ENTRIES, Progress, StateWord, Status, Table, is_held,
};
use crate::wire::{EntryId, EntryReport, Fence, Few, MemoryUse, Name, PeerId, Subject};

/// A killed process's kernels can run on for some milliseconds, so its holds outlast it by this.
pub const GRACE: Duration = Duration::from_millis(200);
/// Entries in use before one is used again. Each remembers 15 endings, so the last 7,680 tokens
/// to end can each say how.
const ROTATION: usize = 512;

/// What an entry keeps alive.
#[derive(Default)]
pub struct Export {
    /// `None` for any number.
    pub opens: Option<u32>,
    pub deadline: u64,
    /// A frame, or a copy that a reader asked for. It has no token.
    pub is_frame: bool,
    /// Its channel, or the name that it is published under.
    pub name: Option<Arc<Name>>,
    pub memory: MemoryUse,
    pub fences: Few<Fence>,
    pub kept: Kept,
    pub keep_alives: Few<KeepAlive>,
    /// What a copy reads from, needed only until the fences pass.
    pub sources: Vec<KeepAlive>,
    /// Readers' copies of it that are being enqueued.
    pub(super) copying: u32,
    /// Those that have been, and whether each keeps this entry for longer than it is unfinished.
    pub(super) copies: Vec<(EntryId, bool)>,
}

impl Export {
    pub fn of_frame(channel: &Arc<Name>) -> Self {
        let name = Some(Arc::clone(channel));
        Self { deadline: u64::MAX, is_frame: true, name, ..Self::default() }
    }

    pub fn of_copy() -> Self {
        Self { opens: Some(1), deadline: u64::MAX, is_frame: true, ..Self::default() }
    }

    pub fn of_token(opens: Option<u32>, deadline: u64, name: Option<Arc<Name>>) -> Self {
        Self { opens, deadline, name, ..Self::default() }
    }
}

/// How one of our tokens stands.
pub struct Standing {
    pub state: StateWord,
    pub progress: Progress,
}

struct TableRow {
    generation: u32,
    export: Option<Export>,
}

struct Holder {
    id: Option<PeerId>,
    holds: Arc<Holds>,
    dies_at: u64,
}

pub struct Exports {
    table: Arc<Table>,
    slots: Vec<TableRow>,
    /// In the order of the next visits. Some may have been freed since.
    pub rota: VecDeque<EntryId>,
    vacant: VecDeque<u32>,
    /// Frames have entries of their own, since they would soon crowd out the tokens' endings.
    vacant_for_frames: Vec<u32>,
    for_tokens: usize,
    readers: BTreeMap<u64, Holder>,
    pub live: usize,
}

fn progress(export: &Export, page: &FencePage) -> Progress {
    page.progress_of_all(export.fences.iter().copied())
}

fn state(table: &Table, id: EntryId) -> &EntryState {
    &table.get(id.index).expect("`insert` has mapped it").state
}

impl Exports {
    pub fn new(table: Arc<Table>) -> Self {
        let (slots, rota, vacant, vacant_for_frames, readers) = Default::default();
        Self { table, slots, rota, vacant, vacant_for_frames, for_tokens: 0, readers, live: 0 }
    }

    /// Takes the next frame's entry back from the caches of the readers of its last.
    pub fn prefetch_for_frame(&self) {
        let next = self.vacant_for_frames.last().and_then(|&index| self.table.get(index).ok());
        next.inspect(|entry| entry.prefetch(prefetch::to_write));
    }

    /// Opens an entry, taking the export only on success.
    pub fn insert(&mut self, export: &mut Export, body: &[u8]) -> Result<EntryId> {
        let reused = match export.is_frame {
            true => self.vacant_for_frames.pop(),
            false if self.for_tokens < ROTATION => None,
            false => self.vacant.pop_front(),
        };
        if reused.is_none() && self.slots.len() == MAX_ENTRIES {
            bail!(
                Resource,
                "this process has {MAX_ENTRIES} live tokens, which is the limit. Revoke those \
                 that no one will open, or give them a shorter ttl."
            );
        }
        let index = reused.unwrap_or(self.slots.len() as u32);
        let entry = self.table.get(index)?;
        if reused.is_none() {
            self.slots.push(TableRow { generation: 0, export: None });
            self.for_tokens += usize::from(!export.is_frame);
        }
        let slot = &mut self.slots[index as usize];
        entry.write(slot.generation, export.deadline, body);
        entry.state.open(slot.generation, export.opens);
        slot.export = Some(std::mem::take(export));
        let id = EntryId { owner: own_id(), index, generation: slot.generation };
        self.rota.push_back(id);
        self.live += 1;
        Ok(id)
    }

    pub fn export(&self, EntryId { index, generation, .. }: EntryId) -> Option<&Export> {
        self.slots.get(index as usize).filter(|slot| slot.generation == generation)?.export.as_ref()
    }

    pub(super) fn export_mut(&mut self, id: EntryId) -> Option<&mut Export> {
        let slot = self.slots.get_mut(id.index as usize)?;
        slot.export.as_mut().filter(|_| slot.generation == id.generation)
    }

    /// Ends a copy's `copying`, and now and then forgets the earlier ones that are gone.
    pub(super) fn end_copy(&mut self, id: EntryId, copy: Option<(EntryId, bool)>) {
        let Some(export) = self.export_mut(id) else { return };
        export.copying -= 1;
        let mut copies = std::mem::take(&mut export.copies);
        if copies.len() == copies.capacity() {
            copies.retain(|&(copy, _)| self.export(copy).is_some());
            copies.reserve(copies.len());
        }
        copies.extend(copy);
        self.export_mut(id).expect("it was there above").copies = copies;
    }

    fn is_pending(&self, id: EntryId, page: &FencePage) -> bool {
        self.export(id).is_some_and(|export| progress(export, page) == Progress::Pending)
    }

    /// Whether the GPU has yet to read it for a reader's copy.
    pub(super) fn is_being_copied(&self, export: &Export, page: &FencePage) -> bool {
        export.copying > 0 || export.copies.iter().any(|&(copy, _)| self.is_pending(copy, page))
    }

    /// Frees the copies of a closed entry that are due. Returns whether one still keeps it.
    #[cold]
    fn visit_copies(&mut self, id: EntryId, page: &FencePage, dropped: &mut Few<Export>) -> bool {
        while let Some(&(copy, stands_in)) = self.export(id).and_then(|it| it.copies.last()) {
            self.visit(copy, page, dropped);
            if self.is_pending(copy, page) || (stands_in && self.export(copy).is_some()) {
                return true;
            }
            self.export_mut(id).map(|export| export.copies.pop());
        }
        false
    }

    pub fn revoke(&self, id: EntryId) {
        self.export(id).inspect(|_| state(&self.table, id).close(id.generation, Status::Revoked));
    }

    pub fn standing(&self, id: EntryId, page: &FencePage) -> Result<Standing> {
        let progress = match self.export(id) {
            None => Progress::Finished,
            Some(export) if self.is_being_copied(export, page) => Progress::Pending,
            Some(export) => progress(export, page),
        };
        Ok(Standing { state: self.table.get(id.index)?.state.of(id.generation), progress })
    }

    pub fn all(&self) -> impl Iterator<Item = (EntryId, &Export)> {
        self.rota.iter().filter_map(|&id| Some((id, self.export(id)?)))
    }

    /// Sums up the live entries, and who holds them.
    pub fn entries(&self) -> BTreeMap<Subject, EntryReport> {
        let mut all = BTreeMap::<_, EntryReport>::new();
        for (id, export) in self.all() {
            let is_open = state(&self.table, id).of(id.generation).status() == Status::Open;
            let subject = match export.name.as_ref().map(|name| name.as_str().into()) {
                None => Subject::Tokens,
                Some(name) if export.is_frame => Subject::Frames(name),
                Some(name) if is_open => Subject::Value(name),
                Some(name) => Subject::OldValues(name),
            };
            let entries = all.entry(subject).or_default();
            entries.count += 1;
            entries.memory.add_all(&export.memory);
            let alive = self.readers.values().filter(|reader| reader.dies_at == u64::MAX);
            for reader in alive.filter(|reader| reader.holds.get(id.index).is_ok_and(is_held)) {
                entries.holders.entry(reader.id).or_default().add_all(&export.memory);
            }
        }
        all
    }

    /// Expires or frees one entry if it is due. What it lets go of is added to `dropped`.
    pub fn visit(&mut self, id: EntryId, page: &FencePage, dropped: &mut Few<Export>) {
        let EntryId { index, generation, .. } = id;
        let has_copies = self.export(id).is_some_and(|export| !export.copies.is_empty());
        let is_closed = || state(&self.table, id).of(generation).status() != Status::Open;
        let is_kept = has_copies && (!is_closed() || self.visit_copies(id, page, dropped));
        let slot = self.slots.get_mut(index as usize).filter(|slot| slot.generation == generation);
        let Some(slot) = slot else { return };
        let Some(export) = &mut slot.export else { return };
        let (state, now) = (state(&self.table, id), now());
        if now >= export.deadline {
            state.close(generation, Status::Expired);
        }
        if progress(export, page) == Progress::Pending {
            return;
        }
        // A cell that cannot be mapped counts as held.
        let holds =
            |reader: &Holder| now < reader.dies_at && reader.holds.get(index).map_or(true, is_held);
        let is_kept = is_kept || export.copying > 0;
        if !is_kept && state.free(generation, || self.readers.values().any(holds)) {
            let is_frame = export.is_frame;
            dropped.extend(slot.export.take());
            slot.generation += 1;
            // A generation never wraps, so a token never comes true again.
            let vacant = (slot.generation < u32::MAX).then_some(index);
            match is_frame {
                true => self.vacant_for_frames.extend(vacant),
                false => self.vacant.extend(vacant),
            }
            self.live -= 1;
        } else if !export.sources.is_empty() {
            let sources = std::mem::take(&mut export.sources);
            dropped.push(Export { sources, ..Export::default() });
        }
    }

    /// Visits the next `count` entries in turn.
    pub fn sweep(&mut self, count: usize, page: &FencePage, dropped: &mut Few<Export>) {
        for _ in 0..count.min(self.rota.len()) {
            let Some(next) = self.rota.pop_front() else { break };
            self.visit(next, page, dropped);
            if self.export(next).is_some() {
                self.rota.push_back(next);
            }
        }
    }

    pub fn add_reader(&mut self, key: u64, id: Option<PeerId>, holds: Arc<Holds>) {
        self.readers.insert(key, Holder { id, holds, dies_at: u64::MAX });
    }

    /// The connections of the live readers.
    pub fn readers(&self) -> impl Iterator<Item = (u64, Option<PeerId>)> {
        let alive = self.readers.iter().filter(|(_, reader)| reader.dies_at == u64::MAX);
        alive.map(|(&key, reader)| (key, reader.id))
    }

    pub fn reader_died(&mut self, key: u64) {
        if let Some(reader) = self.readers.get_mut(&key) {
            reader.dies_at = now() + GRACE.as_nanos() as u64;
        }
    }

    /// Forgets the dead readers whose grace is over. Returns whether another is in its grace.
    pub fn bury_readers(&mut self) -> bool {
        let now = now();
        self.readers.retain(|_, reader| now < reader.dies_at);
        self.readers.values().any(|reader| reader.dies_at != u64::MAX)
    }
}
