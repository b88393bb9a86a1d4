//! A stream's file, kept in memory, and the ledger in it. The input is a flag and the ledger's page.

use std::cell::RefCell;

use crate::Result;
use crate::ledger::{LEDGER_VERSION, Ledger, MAX_UNFINISHED, Unfinished, is_marked, mark_finished};
use crate::wire::{FENCE_WORDS, Fence, PeerId};

pub const SIZE: usize = 8192;
const LEDGER_AT: usize = SIZE / 2;

/// An access beyond the file's size panics.
pub struct Turns(RefCell<[u8; SIZE]>);

impl Turns {
    fn new() -> Self {
        Self([0; SIZE].into())
    }

    pub fn read(&self, offset: usize, bytes: &mut [u8]) -> Result<()> {
        bytes.copy_from_slice(&self.0.borrow()[offset..][..bytes.len()]);
        Ok(())
    }

    pub fn write(&self, offset: usize, bytes: &[u8]) -> Result<()> {
        self.0.borrow_mut()[offset..][..bytes.len()].copy_from_slice(bytes);
        Ok(())
    }
}

const LARGEST: Unfinished = Unfinished {
    block: u64::MAX,
    member: PeerId([7; 16]),
    fence: Fence { word: FENCE_WORDS as u32 - 1, value: (1 << 62) - 1 },
};

pub fn seeds() -> Vec<Vec<u8>> {
    let mut seeds = Vec::new();
    for count in [0, 2, MAX_UNFINISHED] {
        let (unfinished, lost) = (vec![LARGEST; count], vec![u64::MAX; count / 2]);
        let (ledger, file) = (Ledger { block: 5, inside: true, unfinished, lost }, Turns::new());
        ledger.write(&file).unwrap();
        let body = postcard::to_stdvec(&ledger).unwrap();
        seeds.push([&[0], &file.0.borrow()[LEDGER_AT..][..12 + body.len()]].concat());
        seeds.push([vec![1], body].concat());
    }
    seeds
}

pub fn check(bytes: &[u8]) {
    let Some((&flag, body)) = bytes.split_first() else { return };
    // A fuzzer cannot guess a checksum, so with the flag it is given the right header.
    let header = [LEDGER_VERSION, body.len() as u32, crc32fast::hash(body)].map(u32::to_le_bytes);
    let page = [if flag == 0 { &[] } else { header.as_flattened() }, body].concat();
    let file = Turns::new();
    file.write(LEDGER_AT, &page[..page.len().min(SIZE - LEDGER_AT)]).unwrap();
    let Some(mut ledger) = Ledger::read(&file).unwrap() else { return };
    for &Unfinished { block, fence, .. } in &ledger.unfinished.clone() {
        assert!((fence.word as usize) < FENCE_WORDS && fence.value < 1 << 62);
        mark_finished(&file, block).unwrap();
        assert!(is_marked(&file, block).unwrap());
        ledger.lose(block);
    }

    // Whatever a member makes of an accepted ledger fits the page, and the next accepts it.
    ledger.lose(ledger.block);
    ledger.unfinished.resize(MAX_UNFINISHED, LARGEST);
    ledger.write(&file).unwrap();
    let encode = |ledger: &Ledger| postcard::to_stdvec(ledger).unwrap();
    assert_eq!(encode(&Ledger::read(&file).unwrap().unwrap()), encode(&ledger));
}
