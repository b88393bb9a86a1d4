//! This process as an owner: its table, its fences, its socket and its sweeper.

use std::collections::BTreeMap;
use std::sync::Arc;
use std::time::Duration;

use super::exports::Exports;
use super::{Export, Standing};
use crate::Result;
use crate::memory::own_id;
use crate::os::thread::Ticker;
use crate::os::{Mutex, PerProcess, exit};
use crate::peer::Service;
use crate::peer::directory::Directory;
use crate::peer::report::{EntryReport, Subject};
use crate::protocol::fence::OwnFences;
use crate::protocol::{Holds, Table};
use crate::wire::{EntryId, Few, PeerId, Token};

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

static OWNER: PerProcess<Owner> = PerProcess::new();

pub struct Owner {
    pub id: PeerId,
    pub fences: OwnFences,
    pub table: Arc<Table>,
    directory: u32,
    exports: Mutex<Exports>,
    sweeper: Ticker,
}

impl Owner {
    /// The owner, if this process has ever shared anything.
    pub fn existing() -> Option<&'static Self> {
        OWNER.get()
    }

    pub fn get() -> Result<&'static Self> {
        OWNER.get_or_try(|| {
            let (id, service, directory) = (own_id(), Service::get()?, Directory::get()?);
            let table = Arc::new(Table::create("cudashare-table")?);
            let fences = OwnFences::create(id)?;
            // No peer has a token of ours before `get` has returned, so none comes too early.
            service.listen()?;
            let (mut untidy, mut quiet_ticks) = (Some(directory), 0);
            let sweeper = Ticker::start("cudashare-sweep", &exit::INTERPRETER, move || {
                untidy.take().map(Directory::remove_leftovers);
                let busy = Self::existing().is_some_and(Self::tick);
                quiet_ticks = if busy { 0 } else { quiet_ticks + 1 };
                (quiet_ticks < QUIET_TICKS).then_some(SWEEP_INTERVAL)
            })?;
            let exports = Mutex::new(Exports::new(Arc::clone(&table)));
            Ok(Self { id, fences, table, directory: directory.identity(), exports, sweeper })
        })
    }

    /// Returns whether there was anything to look after.
    fn tick(&self) -> bool {
        let visits = self.exports.lock().rota();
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
        let result = work(&mut exports, &mut dropped);
        drop(exports);
        result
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

    pub fn prefetch_for_frame(&self) {
        self.exports.lock().prefetch_for_frame();
    }

    /// Opens an entry with that body. The export is taken only on success.
    pub fn insert(&self, export: &mut Export, body: &[u8]) -> Result<Token> {
        let (index, generation) = self.exports.lock().insert(export, body)?;
        self.sweeper.ring(SWEEP_INTERVAL);
        Ok(Token {
            entry: EntryId { owner: self.id, index, generation },
            directory: self.directory,
        })
    }

    /// Frees the entry if it is due, and says whether it is gone.
    pub fn release(&self, EntryId { index, generation, .. }: EntryId) -> bool {
        self.freeing(|exports, dropped| {
            exports.visit((index, generation), &self.fences.page, dropped);
            !exports.is_live(index, generation)
        })
    }

    /// Ends the entry's opens. It drops nothing, so any thread may call it.
    pub fn close(&self, entry: EntryId) {
        self.exports.lock().revoke(entry.index, entry.generation);
    }

    pub fn revoke(&self, entry: EntryId) {
        self.close(entry);
        self.release(entry);
    }

    pub fn standing(&self, entry: EntryId) -> Result<Standing> {
        self.exports.lock().standing(entry.index, entry.generation, &self.fences.page)
    }

    /// The live entries that have a number of opens.
    pub fn counted(&self) -> Vec<EntryId> {
        let id = |(index, generation)| EntryId { owner: self.id, index, generation };
        self.exports.lock().counted().into_iter().map(id).collect()
    }

    pub fn live(&self) -> usize {
        self.exports.lock().live()
    }

    pub fn entries(&self) -> BTreeMap<Subject, EntryReport> {
        self.exports.lock().entries()
    }

    /// Makes the hold cells of a new connection.
    pub fn admit(&self, key: u64, reader: Option<PeerId>) -> Result<Arc<Holds>> {
        let holds = Arc::new(Holds::create("cudashare-holds")?);
        self.exports.lock().add_reader(key, reader, Arc::clone(&holds));
        Ok(holds)
    }

    pub fn reader_died(&self, key: u64) {
        self.exports.lock().reader_died(key);
        self.sweeper.ring(SWEEP_INTERVAL);
    }
}
