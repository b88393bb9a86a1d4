use std::sync::Arc;

use loom::sync::atomic::Ordering::Relaxed;
use loom::sync::atomic::{AtomicU32, AtomicU64};
use loom::thread;

use crate::state::{Adoption, EntryState, Status, is_held, lower_hold, raise_hold};

const SHARED: u64 = 1;
const REUSED: u64 = 2;

/// One entry, the hold cells of two readers, and the memory behind the entry.
#[derive(Default)]
struct World {
    state: EntryState,
    cells: [AtomicU32; 2],
    memory: AtomicU64,
}

impl World {
    fn shared(opens: Option<u32>) -> Arc<Self> {
        let world = Self::default();
        world.memory.store(SHARED, Relaxed);
        world.state.open(0, opens);
        Arc::new(world)
    }

    fn any_hold(&self) -> bool {
        self.cells.iter().any(is_held)
    }

    /// Frees the entry if it is due, and shares something else in its place.
    fn sweep(&self) -> bool {
        let freed = self.state.free(0, || self.any_hold());
        if freed {
            self.memory.store(REUSED, Relaxed);
            self.state.open(1, None);
        }
        freed
    }

    fn read(&self) {
        assert_eq!(self.memory.load(Relaxed), SHARED, "a reader saw reused memory");
    }

    fn open(&self, cell: usize, raise: fn(&AtomicU32)) -> bool {
        raise(&self.cells[cell]);
        let seen = self.state.of(0);
        let opened = seen.status() == Status::Open && self.state.take(seen);
        if opened {
            self.read();
        }
        lower_hold(&self.cells[cell]);
        opened
    }
}

fn beside<T: 'static>(
    world: &Arc<World>,
    work: impl FnOnce(&World) -> T + 'static,
) -> thread::JoinHandle<T> {
    let world = Arc::clone(world);
    thread::spawn(move || work(&world))
}

fn open_against_revoke(opens: Option<u32>, raise: fn(&AtomicU32)) {
    loom::model(move || {
        let world = World::shared(opens);
        let reader = beside(&world, move |world| world.open(0, raise));
        world.state.close(0, Status::Revoked);
        let freed = world.sweep();
        let opened = reader.join().unwrap();
        assert!(freed || world.sweep(), "the entry was never freed");
        let used = opened && opens.is_some();
        assert_eq!(world.state.of(0).status(), if used { Status::Used } else { Status::Revoked });
    });
}

#[test]
fn memory_is_not_reused_under_a_reader_that_races_a_revoke() {
    open_against_revoke(Some(1), raise_hold);
    open_against_revoke(None, raise_hold);
}

#[test]
#[should_panic = "reused memory"]
fn control_a_hold_without_its_fence_is_missed() {
    open_against_revoke(None, |cell| _ = cell.fetch_add(1, Relaxed));
}

#[test]
fn one_open_goes_to_exactly_one_of_two_readers() {
    let mut model = loom::model::Builder::new();
    model.preemption_bound = Some(3);
    model.check(|| {
        let world = World::shared(Some(1));
        let readers = [0, 1].map(|cell| beside(&world, move |world| world.open(cell, raise_hold)));
        world.sweep();
        assert_eq!(
            readers.map(|reader| reader.join().unwrap()).iter().filter(|&&won| won).count(),
            1
        );
    });
}

/// The middle process holds cell 1, and lets go once the last reader has adopted the entry.
fn hand_over(sweep: fn(&World)) {
    loom::model(move || {
        let world = World::shared(Some(1));
        raise_hold(&world.cells[1]);
        assert!(world.state.take(world.state.of(0)));
        let reader = beside(&world, |world| {
            raise_hold(&world.cells[0]);
            let adoption = world.state.adopt(0);
            assert_eq!(adoption, Adoption::Held);
            lower_hold(&world.cells[1]);
            world.read();
        });
        sweep(&world);
        reader.join().unwrap();
        world.read();
    });
}

#[test]
fn a_hold_that_moves_to_another_reader_is_not_missed() {
    hand_over(|world| _ = world.sweep());
}

#[test]
#[should_panic = "reused memory"]
fn control_one_pass_without_the_seal_misses_a_moving_hold() {
    hand_over(|world| {
        if !world.any_hold() {
            world.memory.store(REUSED, Relaxed);
        }
    });
}

#[test]
fn a_reader_that_adopts_after_the_middle_process_died_is_safe_or_refused() {
    loom::model(|| {
        let world = World::shared(Some(1));
        assert!(world.state.take(world.state.of(0)));
        let reader = beside(&world, |world| {
            raise_hold(&world.cells[0]);
            world.state.adopt(0)
        });
        world.sweep();
        if reader.join().unwrap() == Adoption::Held {
            world.read();
        }
    });
}
