//! The life of a table entry, and the holds on it. `tests/loom` checks this file as it stands.
//!
//! A reader raises its hold cell and then reads the state. The owner seals the state and then
//! reads every hold cell. With a full fence on each side, at least one sees the other.

use super::atomic::{AtomicU32, AtomicU64, Ordering, fence};

pub const MAX_OPENS: u32 = 100_000_000;
const UNLIMITED: u32 = (1 << 27) - 1;
/// How many past generations' endings an entry remembers, at 4 bits each.
const REMEMBERED: u32 = 16;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Status {
    /// Never issued, damaged, or so old that its ending is forgotten.
    Unknown,
    Open,
    Used,
    Revoked,
    Expired,
}

/// The state word. From the top: generation (32 bits), sealed (1), status (3), opened (1), and
/// the opens left (27).
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct StateWord(u64);

impl StateWord {
    const OPENED: u64 = 1 << 27;
    const STATUS: u64 = 7 << 28;
    const SEALED: u64 = 1 << 31;

    fn vacant(generation: u32) -> Self {
        Self(u64::from(generation) << 32)
    }

    fn with(self, status: Status) -> Self {
        Self(self.0 & !Self::STATUS | (status as u64) << 28)
    }

    fn opens(self) -> u32 {
        self.0 as u32 & UNLIMITED
    }

    pub fn generation(self) -> u32 {
        (self.0 >> 32) as u32
    }

    pub fn status(self) -> Status {
        match (self.0 & Self::STATUS) >> 28 {
            1 => Status::Open,
            2 => Status::Used,
            3 => Status::Revoked,
            4 => Status::Expired,
            _ => Status::Unknown,
        }
    }

    /// Every counted open was taken, or an unlimited entry was opened at least once.
    pub fn was_opened(self) -> bool {
        self.0 & Self::OPENED != 0
    }
}

/// What a reader finds after raising its hold on an entry that someone else keeps alive.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Adoption {
    Held,
    /// The owner is deciding whether to free it. Look again.
    Undecided,
    Gone,
}

#[derive(Default)]
#[repr(C)]
pub struct EntryState {
    word: AtomicU64,
    /// Status and opened bit of past generations, each at `generation % REMEMBERED`.
    endings: AtomicU64,
}

pub fn raise_hold(cell: &AtomicU32) {
    cell.fetch_add(1, Ordering::Relaxed);
    // Pairs with the fence in `EntryState::free`.
    fence(Ordering::SeqCst);
}

pub fn lower_hold(cell: &AtomicU32) {
    // Release pairs with `is_held`: our reads of the memory come before the owner's reuse.
    cell.fetch_sub(1, Ordering::Release);
}

pub fn is_held(cell: &AtomicU32) -> bool {
    cell.load(Ordering::Acquire) != 0
}

impl EntryState {
    fn load(&self) -> StateWord {
        // Acquire pairs with the stores in `open` and `free`.
        StateWord(self.word.load(Ordering::Acquire))
    }

    /// How that generation stands, or how it ended.
    pub fn of(&self, generation: u32) -> StateWord {
        let now = self.load();
        if now.generation() == generation {
            return now;
        }
        // Acquire pairs with `free`, so the second load shows if the ending was overwritten.
        let ending = self.endings.load(Ordering::Acquire) >> (generation % REMEMBERED * 4) & 15;
        let age = self.load().generation().wrapping_sub(generation);
        let ended = StateWord(StateWord::vacant(generation).0 | ending << 27);
        let credible = (1..REMEMBERED).contains(&age) && ended.status() != Status::Open;
        if credible { ended } else { StateWord::vacant(generation) }
    }

    /// The present generation, if that one's ending has been forgotten since.
    pub fn long_after(&self, generation: u32) -> Option<u32> {
        Some(self.load().generation()).filter(|now| now.saturating_sub(generation) >= REMEMBERED)
    }

    /// The owner publishes an entry whose other fields it has written.
    pub fn open(&self, generation: u32, opens: Option<u32>) {
        let open = StateWord::vacant(generation).with(Status::Open);
        self.word.store(open.0 | u64::from(opens.unwrap_or(UNLIMITED)), Ordering::Release);
    }

    /// Changes that generation if it is still open, and returns whether it was.
    fn change(&self, generation: u32, change: impl Fn(StateWord) -> StateWord) -> bool {
        let update = |word| {
            let now = StateWord(word);
            (now.generation() == generation && now.status() == Status::Open).then(|| change(now).0)
        };
        // Release: the taker's mapping of the memory comes before the owner's exit.
        self.word.fetch_update(Ordering::AcqRel, Ordering::Acquire, update).is_ok()
    }

    /// A reader that holds the entry, and has since `seen` it open, takes one of its opens.
    pub fn take(&self, seen: StateWord) -> bool {
        if seen.opens() == UNLIMITED {
            if !seen.was_opened() {
                self.change(seen.generation(), |now| StateWord(now.0 | StateWord::OPENED));
            }
            return true;
        }
        self.change(seen.generation(), |now| match now.opens() {
            0 | 1 => StateWord(now.0 & !1 | StateWord::OPENED).with(Status::Used),
            _ => StateWord(now.0 - 1),
        })
    }

    /// The owner ends the opens early.
    pub fn close(&self, generation: u32, why: Status) {
        self.change(generation, |now| now.with(why));
    }

    /// A reader that has raised its hold asks whether the hold counts, open or not.
    pub fn adopt(&self, generation: u32) -> Adoption {
        match self.load() {
            now if now.generation() != generation => Adoption::Gone,
            now if now.0 & StateWord::SEALED != 0 => Adoption::Undecided,
            _ => Adoption::Held,
        }
    }

    /// The owner ends a closed generation that no one holds, and returns whether it did.
    ///
    /// The seal is what makes one pass over the cells enough. Without it, a hold could move from
    /// a cell that is yet to be read to one that has been, as memory is shared onward.
    pub fn free(&self, generation: u32, any_hold: impl Fn() -> bool) -> bool {
        let closed = self.of(generation);
        if closed.status() == Status::Open || any_hold() {
            return false;
        }
        // Relaxed: readers do not write a closed state, and the fence orders this store.
        self.word.store(closed.0 | StateWord::SEALED, Ordering::Relaxed);
        // Pairs with the fence in `raise_hold`.
        fence(Ordering::SeqCst);
        if any_hold() {
            self.word.store(closed.0 & !StateWord::SEALED, Ordering::Release);
            return false;
        }
        let shift = generation % REMEMBERED * 4;
        let others = self.endings.load(Ordering::Relaxed) & !(15 << shift);
        self.endings.store(others | (closed.0 >> 27 & 15) << shift, Ordering::Release);
        self.word.store(StateWord::vacant(generation + 1).0, Ordering::Release);
        true
    }
}
