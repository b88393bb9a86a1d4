use std::sync::Arc;
use std::time::Duration;

use loom::sync::atomic::Ordering::{Acquire, Relaxed, Release};
use loom::sync::atomic::{AtomicBool, AtomicU32, AtomicU64};
use loom::thread;

use crate::bell::Bell;
use crate::ring::{Ring, RingCell, Seat};
use crate::state::{EntryState, Status, is_held, lower_hold, raise_hold};

const DEPTH: u64 = 2;
const FRAMES: u64 = 4;

/// An entry, one reader's hold cell for it, and its memory, which holds a frame's number.
#[derive(Default)]
struct Slot {
    state: EntryState,
    hold: AtomicU32,
    memory: AtomicU64,
}

#[derive(Default)]
struct World {
    head: AtomicU64,
    cells: [RingCell; DEPTH as usize],
    slots: [Slot; FRAMES as usize],
    seat: Seat,
    room: Bell,
    frames: Bell,
}

fn sleep_until(bell: &Bell, ready: impl Fn() -> bool) {
    while !bell.sleep(|| if ready() { (true, None) } else { (false, Some(Duration::MAX)) }) {}
}

/// How a reader gets from the ring to an entry.
type Find = fn(&World, &mut u64) -> Option<usize>;

impl World {
    fn ring(&self) -> Ring<'_> {
        Ring { head: &self.head, cells: &self.cells }
    }

    /// Sends every frame, in the slot of a closed one wherever that is free, and then closes.
    fn write(&self, waits_for_reader: bool) {
        let (mut sent, mut fresh) = (Vec::<(usize, u32)>::new(), 0..);
        for seq in 0..FRAMES {
            if waits_for_reader && seq >= DEPTH {
                sleep_until(&self.room, || self.seat.cursor() > seq - DEPTH);
            }
            let freed = seq.checked_sub(DEPTH + 1).map(|old| sent[old as usize]).filter(
                |&(i, generation)| {
                    self.slots[i].state.free(generation, || is_held(&self.slots[i].hold))
                },
            );
            let (index, generation) =
                freed.map_or_else(|| (fresh.next().unwrap(), 0), |(i, g)| (i, g + 1));
            self.slots[index].memory.store(seq, Relaxed);
            self.slots[index].state.open(generation, None);
            self.ring().publish(seq, (index as u64) << 32 | u64::from(generation));
            sent.push((index, generation));
            if waits_for_reader {
                self.frames.ring(|| ());
            }
            if let Some((index, generation)) = seq.checked_sub(DEPTH).map(|old| sent[old as usize])
            {
                self.slots[index].state.close(generation, Status::Revoked);
            }
        }
        self.ring().close(FRAMES);
    }

    fn hold(&self, entry: u64) -> Option<usize> {
        let (index, slot) = ((entry >> 32) as usize, &self.slots[(entry >> 32) as usize]);
        raise_hold(&slot.hold);
        if slot.state.of(entry as u32).status() == Status::Open {
            return Some(index);
        }
        lower_hold(&slot.hold);
        None
    }

    /// Reads the next frame if there is one, and returns its number.
    fn read(&self, find: Find, next: &mut u64) -> Option<u64> {
        let slot = &self.slots[find(self, next)?];
        self.seat.advance(*next + 1);
        self.room.ring(|| ());
        assert_eq!(slot.memory.load(Relaxed), *next, "a reader saw another frame");
        lower_hold(&slot.hold);
        *next += 1;
        Some(*next - 1)
    }
}

/// The reader makes `turns` tries beside the writer, and drains the ring afterwards.
fn stream(waits_for_reader: bool, turns: usize, find: Find, check: fn(&[u64])) {
    let mut model = loom::model::Builder::new();
    model.preemption_bound = Some(2);
    model.check(move || {
        let world = Arc::new(World::default());
        let theirs = Arc::clone(&world);
        let writer = thread::spawn(move || theirs.write(waits_for_reader));
        let (mut next, mut seen) = (0, Vec::new());
        for _ in 0..turns {
            if waits_for_reader {
                sleep_until(&world.frames, || world.ring().head().sent > next);
            }
            seen.extend(world.read(find, &mut next));
        }
        writer.join().unwrap();
        seen.extend(std::iter::from_fn(|| world.read(find, &mut next)));
        assert!(world.ring().head().closed);
        check(&seen);
    });
}

const OLDEST: Find = |world, next| world.ring().find(next, false, |entry| world.hold(entry));
const NEWEST: Find = |world, next| world.ring().find(next, true, |entry| world.hold(entry));

fn none_lost(seen: &[u64]) {
    assert_eq!(seen, [0, 1, 2, 3], "a frame was lost");
}

#[test]
fn a_reader_of_all_frames_gets_each_whole_and_no_one_sleeps_for_ever() {
    stream(true, 2, OLDEST, none_lost);
}

#[test]
#[should_panic = "was lost"]
fn control_a_writer_that_does_not_wait_loses_frames() {
    stream(false, 1, OLDEST, none_lost);
}

#[test]
fn a_reader_that_is_overtaken_gets_whole_frames_in_order_and_the_last() {
    stream(false, 1, OLDEST, |seen| assert!(seen.is_sorted() && seen.ends_with(&[2, 3])));
    stream(false, 1, NEWEST, |seen| assert!(seen.is_sorted() && seen.ends_with(&[3])));
}

#[test]
#[should_panic = "another frame"]
fn control_a_reader_that_takes_no_hold_sees_another_frame() {
    let unheld: Find = |world, next| {
        let index = world.ring().find(next, false, |entry| Some((entry >> 32) as usize))?;
        world.slots[index].hold.fetch_add(1, Relaxed);
        Some(index)
    };
    stream(false, 1, unheld, |_| ());
}

/// A reader drains its descriptor, asks for a poke and looks, while a writer makes news twice.
fn poll(arm_first: bool) {
    loom::model(move || {
        let shared = Arc::new((Bell::default(), AtomicU64::new(0), AtomicBool::new(false)));
        let theirs = Arc::clone(&shared);
        shared.0.arm();
        let writer = thread::spawn(move || {
            let (bell, news, readable) = &*theirs;
            for count in 1..=2 {
                news.store(count, Release);
                bell.ring(|| _ = readable.swap(true, Release));
            }
        });
        let (bell, news, readable) = &*shared;
        readable.swap(false, Acquire);
        arm_first.then(|| bell.arm());
        let seen = news.load(Acquire);
        (!arm_first).then(|| bell.arm());
        writer.join().unwrap();
        assert!(seen == 2 || readable.load(Relaxed), "the descriptor hides news");
    });
}

#[test]
fn a_descriptor_is_readable_whenever_there_is_unseen_news() {
    poll(true);
}

#[test]
#[should_panic = "hides news"]
fn control_looking_before_arming_misses_news() {
    poll(false);
}
