//! Shared pages that a faulty peer has written: a table entry, a ring, and a stream's ledger.
//!
//! These files of the product are private, so they are compiled here as they stand.
#![no_main]

use std::sync::{LazyLock, atomic};

use cudashare::os::pages::{Mmap, create};
use cudashare::{Error, Kind, Result, os, wire};

macro_rules! error {
    ($kind:ident, $text:literal) => {
        crate::Error { kind: crate::Kind::$kind, message: $text.into() }
    };
}

#[allow(dead_code)]
#[path = "../../../../src/protocol/entry.rs"]
mod entry;
#[path = "../../../../src/shared_stream/ledger.rs"]
mod ledger;
#[allow(dead_code)]
#[path = "../../../../src/protocol/ring.rs"]
mod ring;
#[allow(dead_code)]
#[path = "../../../../src/protocol/state.rs"]
mod state;

mod channel;
mod table;
mod turns;

libfuzzer_sys::fuzz_target!(init: cudashare_fuzz::sow("pages", seeds()), |bytes: &[u8]| {
    match bytes {
        [0, page @ ..] => table::check(page),
        [1, page @ ..] => channel::check(page),
        [2, page @ ..] => turns::check(page),
        _ => {}
    }
});

fn seeds() -> impl Iterator<Item = Vec<u8>> {
    let kinds = (0..).zip([table::seeds(), channel::seeds(), turns::seeds()]);
    kinds.flat_map(|(kind, seeds)| seeds.into_iter().map(move |seed| [vec![kind], seed].concat()))
}

const PAGE_SIZE: usize = 512;
static PAGE: LazyLock<Mmap> =
    LazyLock::new(|| Mmap::new(&create("fuzz", PAGE_SIZE).unwrap(), 0, PAGE_SIZE, true).unwrap());

/// Makes the page those bytes, and then zeros.
fn scribble(bytes: &[u8]) {
    let mut padded = [0; PAGE_SIZE];
    let size = bytes.len().min(PAGE_SIZE);
    padded[..size].copy_from_slice(&bytes[..size]);
    for (cell, &word) in PAGE.cells::<atomic::AtomicU64>().iter().zip(padded.as_chunks().0) {
        cell.store(u64::from_le_bytes(word), atomic::Ordering::Relaxed);
    }
}

fn page_bytes() -> Vec<u8> {
    let cells = PAGE.cells::<atomic::AtomicU64>().iter();
    cells.flat_map(|cell| cell.load(atomic::Ordering::Relaxed).to_le_bytes()).collect()
}
