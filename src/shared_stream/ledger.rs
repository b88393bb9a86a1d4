//! What a stream's file says: which blocks are unfinished, and which were cut short.

use serde::{Deserialize, Serialize};

use super::turns::{SIZE, Turns};
use crate::Result;
use crate::os::now;
use crate::wire::{Fence, PeerId};

pub const LEDGER_VERSION: u32 = 1;
/// A member writes its block's number at `MARKS_AT + 8 * (number % MARKS)` once the GPU has
/// finished it. Its fence page ends with it, and this tells a later member that nothing was lost.
const MARKS_AT: usize = 2048;
const MARKS: u64 = 256;
/// The ledger has the second page, so that a death cannot cut its one write in two.
const LEDGER_AT: usize = SIZE / 2;
/// With so many unfinished blocks, the next waits until they are finished, and the page is enough.
pub const MAX_UNFINISHED: usize = 64;
const MAX_LOST: usize = 32;

#[derive(Clone, Copy, Debug, Serialize, Deserialize)]
pub struct Unfinished {
    pub block: u64,
    pub member: PeerId,
    pub fence: Fence,
}

/// Only the member whose turn it is writes it.
#[derive(Debug, Default, Serialize, Deserialize)]
pub struct Ledger {
    /// The number of the latest block.
    pub block: u64,
    /// That block has not been left.
    pub inside: bool,
    /// Each member's last block, not only the latest of all, whose member may die.
    pub unfinished: Vec<Unfinished>,
    /// The latest blocks whose members died before they were finished.
    pub lost: Vec<u64>,
}

impl Ledger {
    /// A new one numbers its blocks from the clock, so they differ from any that came before.
    pub fn new() -> Self {
        Self { block: now(), ..Self::default() }
    }

    /// `None` if it is damaged, or is being written.
    pub fn read(turns: &Turns) -> Result<Option<Self>> {
        let mut page = [0; SIZE - LEDGER_AT];
        turns.read(LEDGER_AT, &mut page)?;
        let word = |at: usize| u32::from_le_bytes(std::array::from_fn(|i| page[at + i]));
        let (version, size, checksum) = (word(0), word(4) as usize, word(8));
        if (version, size, checksum) == (0, 0, 0) {
            return Ok(Some(Self::new()));
        }
        let bytes = page[12..].get(..size).filter(|bytes| crc32fast::hash(bytes) == checksum);
        let sound = |ledger: &Self| {
            ledger.unfinished.len() <= MAX_UNFINISHED
                && ledger.lost.len() <= MAX_LOST
                && ledger.unfinished.iter().all(|block| block.fence.is_sound())
        };
        let ledger = bytes.filter(|_| version == LEDGER_VERSION).map(postcard::from_bytes);
        Ok(ledger.and_then(Result::ok).filter(sound))
    }

    pub fn write(&self, turns: &Turns) -> Result<()> {
        let bytes = postcard::to_stdvec(self).expect("a vector takes any ledger");
        let header = [LEDGER_VERSION, bytes.len() as u32, crc32fast::hash(&bytes)];
        turns.write(LEDGER_AT, &[header.map(u32::to_le_bytes).as_flattened(), &bytes].concat())
    }

    pub fn lose(&mut self, block: u64) {
        self.lost.push(block);
        self.lost.drain(..self.lost.len().saturating_sub(MAX_LOST));
    }
}

fn mark_of(block: u64) -> usize {
    MARKS_AT + 8 * (block % MARKS) as usize
}

pub fn mark_finished(turns: &Turns, block: u64) -> Result<()> {
    turns.write(mark_of(block), &block.to_le_bytes())
}

pub fn is_marked(turns: &Turns, block: u64) -> Result<bool> {
    let mut mark = [0; 8];
    turns.read(mark_of(block), &mut mark).map(|()| u64::from_le_bytes(mark) == block)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_fullest_ledger_fits_its_page() {
        let fence = Fence { word: u32::MAX, value: u64::MAX };
        let unfinished =
            vec![Unfinished { block: u64::MAX, member: PeerId([0; 16]), fence }; MAX_UNFINISHED];
        let mut ledger = Ledger { block: u64::MAX, unfinished, ..Ledger::default() };
        (0..2 * MAX_LOST as u64).for_each(|number| ledger.lose(u64::MAX - number));
        assert_eq!((ledger.lost.len(), ledger.lost[0]), (MAX_LOST, u64::MAX - MAX_LOST as u64));
        assert!(12 + postcard::to_stdvec(&ledger).unwrap().len() <= SIZE - LEDGER_AT);
    }
}
