//! Wakes another process, with no system call unless it sleeps. `tests/loom` checks this file as
//! it stands.
//!
//! A sleeper says so and then looks for news. A ringer makes the news and then looks for sleepers.
//! With a full fence on each side, at least one sees the other. A ringer takes nothing back before
//! it has woken, so one that is stopped or killed hides no later ring.

use std::time::Duration;

use super::atomic::{AtomicU32, Ordering, fence};
use super::futex;

#[derive(Default)]
#[repr(C, align(64))]
pub struct Bell {
    sleepers: AtomicU32,
    /// The futex.
    rings: AtomicU32,
    /// Odd while the owner wants a descriptor made readable. Each request is a new number.
    armed: AtomicU32,
    _spare: [AtomicU32; 13],
}

impl Bell {
    /// Calls `look` and, if that gives a time, sleeps so long at most. A ring since cuts it short.
    pub fn sleep<T>(&self, look: impl FnOnce() -> (T, Option<Duration>)) -> T {
        self.sleepers.fetch_add(1, Ordering::Relaxed);
        // Pairs with the fence in `ring`.
        fence(Ordering::SeqCst);
        // Acquire pairs with `ring`: if this sees a ring, `look` sees its news.
        let seen = self.rings.load(Ordering::Acquire);
        let (found, time) = look();
        time.inspect(|&time| futex::wait(&self.rings, seen, time));
        self.sleepers.fetch_sub(1, Ordering::Relaxed);
        found
    }

    /// Asks the next ring to `poke`. Look for news afterwards. Calls must not overlap.
    pub fn arm(&self) {
        // Relaxed: the fence orders it, and pairs with the one in `ring`.
        let next = |armed: u32| Some((armed | 1).wrapping_add(2));
        let _ = self.armed.fetch_update(Ordering::Relaxed, Ordering::Relaxed, next);
        fence(Ordering::SeqCst);
    }

    pub fn ring(&self, poke: impl FnOnce()) {
        fence(Ordering::SeqCst);
        if self.sleepers.load(Ordering::Relaxed) != 0 {
            self.rings.fetch_add(1, Ordering::Release);
            futex::wake_all(&self.rings);
        }
        let armed = self.armed.load(Ordering::Relaxed);
        if armed % 2 == 1 {
            poke();
            // It fails if the owner has taken the poke and asked again.
            let _ =
                self.armed.compare_exchange(armed, armed - 1, Ordering::Relaxed, Ordering::Relaxed);
        }
    }
}
