//! This process as an owner: its table, its fences, its socket and its sweeper.

use std::sync::Arc;
use std::time::Duration;

use super::{Export, Exports, Standing};
use crate::Result;
use crate::lease::reaper;
use crate::memory::{Segment, own_id};
use crate::os::{Fd, Mutex, PerProcess, Ticker, exit, shortage};
use crate::peer::{Directory, ReaderHandler, Service, listen, report};
use crate::protocol::{Holds, MAX_BODY, OwnFences, Table};
use crate::wire::{EntryId, Few, PeerId, Report, Token};

/// Each share adds one entry, so visiting several keeps the dead ones a fraction of the live.
const VISITS_PER_SHARE: usize = 4;
/// Visits under one hold of the lock.
const VISITS_AT_ONCE: usize = 256;
const SWEEP_INTERVAL: Duration = Duration::from_millis(50);
/// A tick visits this many entries at most, or more if a round would else exceed so many ticks.
const VISITS_PER_TICK: usize = 4096;
const TICKS_PER_ROUND: usize = 16;
/// The sweeper ticks on this often with nothing to do, so that the next share need not wake it.
const QUIET_TICKS: u32 = 40;

static OWNER: PerProcess<Arc<Owner>> = PerProcess::new();

pub struct Owner {
    pub id: PeerId,
    pub fences: OwnFences,
    table: Arc<Table>,
    directory: &'static Directory,
    exports: Mutex<Exports>,
    sweeper: Ticker,
}

impl Owner {
    /// The owner, if this process has ever shared anything.
    pub fn existing() -> Option<&'static Self> {
        OWNER.get().map(Arc::as_ref)
    }

    pub fn get() -> Result<&'static Self> {
        let start = || {
            let (id, service, directory) = (own_id(), Service::get()?, Directory::get()?);
            let table = Arc::new(Table::create("cudashare-table")?);
            let fences = OwnFences::create(id)?;
            // No peer has a token of ours before `get` has returned, so none comes too early.
            listen()?;
            directory.remove_leftovers();
            let mut quiet_ticks = 0;
            let sweeper = Ticker::start("cudashare-sweep", &exit::INTERPRETER, move || {
                let busy = Self::existing().is_some_and(Self::tick);
                quiet_ticks = if busy { 0 } else { quiet_ticks + 1 };
                (quiet_ticks < QUIET_TICKS).then_some(SWEEP_INTERVAL)
            })?;
            let exports = Mutex::new(Exports::new(Arc::clone(&table)));
            let owner = Arc::new(Self { id, fences, table, directory, exports, sweeper });
            service.readers.get_or_init(|| Arc::clone(&owner) as _);
            reaper::CHORES.add(|| Self::existing().is_some_and(|own| own.fences.fail_faulted()));

            report::PARTS.add(Self::describe);
            Ok(owner)
        };
        OWNER.get_or_try(|| shortage::retrying(start)).map(Arc::as_ref)
    }

    fn describe(report: &mut Report) {
        Self::existing().inspect(|owner| report.entries = owner.exports.lock().entries());
    }

    /// Returns whether there was anything to look after.
    fn tick(&self) -> bool {
        let visits = self.exports.lock().rota.len();
        let mut due = visits.min(VISITS_PER_TICK.max(visits / TICKS_PER_ROUND));
        for _ in 0..visits.div_ceil(VISITS_AT_ONCE) {
            // A batch that frees something is not counted, so many entries end in one tick.
            let freed = self.freeing(|exports, dropped| {
                exports.sweep(VISITS_AT_ONCE, &self.fences.page, dropped);
                !dropped.is_empty()
            });
            due = due.saturating_sub(if freed { 0 } else { VISITS_AT_ONCE });
            if due == 0 {
                break;
            }
        }
        self.exports.lock().bury_readers() || visits > 0
    }

    /// Runs `work` under the lock, and drops what it freed outside.
    fn freeing<T>(&self, work: impl FnOnce(&mut Exports, &mut Few<Export>) -> T) -> T {
        let mut dropped = Few::new();
        let mut exports = self.exports.lock();
        // Locals are dropped in reverse order.
        work(&mut exports, &mut dropped)
    }

    fn sweep(&self, count: usize) {
        self.freeing(|exports, dropped| exports.sweep(count, &self.fences.page, dropped));
    }

    pub fn sweep_a_little(&self) {
        self.sweep(VISITS_PER_SHARE);
    }

    /// Worth its time only in place of a new segment, which takes about a millisecond.
    pub fn sweep_for_memory(&self) {
        self.sweep(VISITS_AT_ONCE);
    }

    pub fn sweep_all(&self) {
        let visits = self.exports.lock().rota.len();
        (0..visits.div_ceil(VISITS_AT_ONCE)).for_each(|_| self.sweep(VISITS_AT_ONCE));
    }

    pub fn prefetch_for_frame(&self) {
        self.exports.lock().prefetch_for_frame();
    }

    /// Opens an entry with that body. The export is taken only on success.
    pub fn insert(&self, export: &mut Export, body: &[u8]) -> Result<Token> {
        let entry = self.exports.lock().insert(export, body)?;
        self.sweeper.ring(SWEEP_INTERVAL);
        Ok(Token { entry, directory: self.directory.identity() })
    }

    /// Frees the entry if it is due, and says whether it is gone.
    pub fn release(&self, entry: EntryId) -> bool {
        self.freeing(|exports, dropped| {
            exports.visit(entry, &self.fences.page, dropped);
            exports.export(entry).is_none()
        })
    }

    /// Ends the entry's opens. It drops nothing, so any thread may call it.
    pub fn close(&self, entry: EntryId) {
        self.exports.lock().revoke(entry);
    }

    pub fn revoke(&self, entry: EntryId) {
        self.close(entry);
        self.release(entry);
    }

    pub fn standing(&self, entry: EntryId) -> Result<Standing> {
        self.exports.lock().standing(entry, &self.fences.page)
    }

    /// The live entries that have a number of opens.
    pub fn counted(&self) -> Vec<EntryId> {
        let is_counted = |export: &Export| export.opens.is_some() && !export.is_frame;
        self.exports.lock().all().filter(|(_, it)| is_counted(it)).map(|(id, _)| id).collect()
    }

    /// Keeps a token's entry, even if the reader that holds it dies.
    pub fn begin_copy(&'static self, entry: EntryId) -> Result<Original> {
        let mut exports = self.exports.lock();
        let export = exports.export_mut(entry).filter(|it| entry.owner == self.id && !it.is_frame);
        let export = export.ok_or_else(|| error!(NotFound, "it has no such token"))?;
        export.copying += 1;
        Ok(Original { owner: self, entry, segments: export.kept.segments.clone(), copy: None })
    }

    /// Whether a reader's copy is unfinished.
    pub fn is_copying(&self) -> bool {
        let exports = self.exports.lock();
        exports.all().any(|(_, export)| exports.is_being_copied(export, &self.fences.page))
    }

    pub(super) fn readers(&self) -> Vec<(u64, Option<PeerId>)> {
        self.exports.lock().readers().collect()
    }

    pub(super) fn has_reader(&self, key: u64) -> bool {
        self.exports.lock().readers().any(|(found, _)| found == key)
    }

    pub fn live(&self) -> usize {
        self.exports.lock().live
    }
}

/// An entry that is being copied for a reader.
pub struct Original {
    owner: &'static Owner,
    entry: EntryId,
    /// In the order of its manifest.
    pub segments: Few<Arc<Segment>>,
    copy: Option<(EntryId, bool)>,
}

impl Original {
    pub fn body<'a>(&self, buffer: &'a mut [u8; MAX_BODY]) -> Result<&'a [u8]> {
        Ok(self.owner.table.get(self.entry.index)?.read(self.entry.generation, buffer)?.0)
    }

    /// The entry now lasts until that copy is finished or, if it `stands_in`, freed.
    pub fn copied(mut self, copy: EntryId, stands_in: bool) {
        self.copy = Some((copy, stands_in));
    }
}

impl Drop for Original {
    fn drop(&mut self) {
        self.owner.exports.lock().end_copy(self.entry, self.copy);
    }
}

impl ReaderHandler for Owner {
    fn pages(&self) -> [&Fd; 2] {
        [self.table.file(), &self.fences.page.file]
    }

    fn admit(&self, key: u64, reader: Option<PeerId>) -> Result<Arc<Holds>> {
        let holds = Arc::new(Holds::create("cudashare-holds")?);
        self.exports.lock().add_reader(key, reader, Arc::clone(&holds));
        Ok(holds)
    }

    fn dismiss(&self, key: u64) {
        self.exports.lock().reader_died(key);
        self.sweeper.ring(SWEEP_INTERVAL);
    }
}
