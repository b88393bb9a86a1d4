//! The shared pages: an owner's table of entries, and each reader's hold cells.
#![allow(unsafe_code)]

use std::sync::atomic::Ordering::Relaxed;
use std::sync::atomic::{AtomicU32, AtomicU64};

use super::state::EntryState;
use crate::Result;
use crate::os::{AtomicCell, SharedArray};

pub const MAX_ENTRIES: usize = 1 << 22;
const BODY_WORDS: usize = 60;
pub const MAX_BODY: usize = BODY_WORDS * 8;

pub type Table = SharedArray<Entry, MAX_ENTRIES>;
/// How many holds one reader has on each entry. Only that reader writes them.
pub type Holds = SharedArray<AtomicU32, MAX_ENTRIES>;

/// Accesses to all but the state are relaxed: opening the state publishes them.
#[repr(C)]
pub struct Entry {
    pub state: EntryState,
    /// Nanoseconds of `CLOCK_MONOTONIC`.
    deadline: AtomicU64,
    size: AtomicU32,
    /// Shows a faulty peer's scribble, which could otherwise describe the wrong memory.
    checksum: AtomicU32,
    body: [AtomicU64; BODY_WORDS],
}

const _: () = assert!(size_of::<Entry>() == 512);
// SAFETY: it has only atomic integers, and its size is asserted above.
unsafe impl AtomicCell for Entry {}

fn checksum(generation: u32, deadline: u64, body: &[u8]) -> u32 {
    let mut hasher = crc32fast::Hasher::new_with_initial(generation);
    hasher.update(&deadline.to_le_bytes());
    hasher.update(body);
    hasher.finalize()
}

impl Entry {
    pub fn write(&self, generation: u32, deadline: u64, body: &[u8]) {
        let (whole, rest) = body.as_chunks();
        let last =
            rest.iter().rev().map(|&byte| u64::from(byte)).reduce(|high, low| high << 8 | low);
        let values = whole.iter().map(|bytes| u64::from_le_bytes(*bytes)).chain(last);
        self.body.iter().zip(values).for_each(|(word, value)| word.store(value, Relaxed));
        self.deadline.store(deadline, Relaxed);
        self.size.store(body.len() as u32, Relaxed);
        self.checksum.store(checksum(generation, deadline, body), Relaxed);
    }

    /// Fetches the two lines that a plain frame's entry takes.
    pub fn prefetch(&self, fetch: impl Fn(&AtomicU64)) {
        fetch(&self.deadline);
        fetch(&self.body[8]);
    }

    /// Tells an old generation from a scribble: the body is the present generation's or, while
    /// the entry is vacant, the one before. The owner may be rewriting it, so look more than once.
    pub fn has_forgotten(&self, generation: u32) -> bool {
        let is_body_of = |generation| self.read(generation, &mut [0; MAX_BODY]).is_ok();
        let intact = || {
            self.state
                .long_after(generation)
                .is_some_and(|now| is_body_of(now) || is_body_of(now - 1))
        };
        (0..3).any(|_| intact())
    }

    /// Copies the body out, and returns it with the deadline.
    pub fn read<'a>(
        &self,
        generation: u32,
        buffer: &'a mut [u8; MAX_BODY],
    ) -> Result<(&'a [u8], u64)> {
        let size = (self.size.load(Relaxed) as usize).min(MAX_BODY);
        for (word, bytes) in self.body.iter().zip(buffer.as_chunks_mut().0).take(size.div_ceil(8)) {
            *bytes = word.load(Relaxed).to_le_bytes();
        }
        let (body, deadline) = (&buffer[..size], self.deadline.load(Relaxed));
        if checksum(generation, deadline, body) != self.checksum.load(Relaxed) {
            return Err(damaged());
        }
        Ok((body, deadline))
    }
}

pub fn damaged() -> crate::Error {
    error!(
        Protocol,
        "the owner's shared record of this token is damaged: a faulty process wrote over it. \
         Share the value again."
    )
}
