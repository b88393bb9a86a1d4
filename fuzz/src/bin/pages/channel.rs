//! A ring, as a reader drains it. The input is a depth, a mode, a cursor, and the head and cells.

use std::sync::atomic::AtomicU64;

use crate::os::pages;
use crate::ring::{Ring, RingCell};
use crate::{PAGE, page_bytes, scribble};

// SAFETY: it is two atomic integers of 8 bytes.
unsafe impl pages::AtomicCell for RingCell {}

fn ring(depth: u8) -> Ring<'static> {
    let depth = usize::from(depth.clamp(2, 31));
    Ring { head: &PAGE.cells::<AtomicU64>()[0], cells: &PAGE.cells()[1..=depth] }
}

pub fn seeds() -> Vec<Vec<u8>> {
    let seed = |(depth, sent, newest): (u8, u64, bool)| {
        scribble(&[]);
        (0..sent).for_each(|seq| ring(depth).publish(seq, seq << 32 | (seq / 2)));
        if newest {
            ring(depth).close(sent);
        }
        [&[depth, newest.into()][..], &1u64.to_le_bytes(), &page_bytes()].concat()
    };
    [(2, 0, false), (4, 3, false), (4, 9, true), (31, 99, false)].map(seed).into()
}

pub fn check(bytes: &[u8]) {
    let Some((&[depth, newest, cursor @ ..], page)) = bytes.split_first_chunk::<10>() else {
        return;
    };
    scribble(page);
    let (ring, newest, mut next) = (ring(depth), newest % 2 == 1, u64::from_le_bytes(cursor));
    let (sent, mut looks, mut least) = (ring.head().sent, 0, next);
    // Odd entries stand for frames that have been closed.
    let mut hold = |entry: u64| {
        looks += 1;
        entry.is_multiple_of(2).then_some(entry)
    };
    while let Some(entry) = ring.find(&mut next, newest, &mut hold) {
        assert!((least.max(ring.oldest(sent))..sent).contains(&next));
        assert!(!newest || next == sent - 1);
        assert_eq!(ring.entry(next), Some(entry));
        next += 1;
        least = next;
    }
    assert!(next >= sent.max(least) && looks <= ring.cells.len());

    // The writer's next frame mends the ring.
    let seq = u64::from_le_bytes(cursor) >> 2;
    ring.publish(seq, 8);
    assert_eq!(ring.find(&mut { seq }, newest, Some), Some(8));
}
