//! Empties the caches before a call fails for want of descriptors or memory.

use std::sync::atomic::{AtomicBool, Ordering};

use rustix::process::{Resource, getrlimit};

use super::{Hooks, PerProcess, exit, thread};
use crate::{Kind, Result};

/// Each empties a cache. They may call the driver, and never take the GIL.
pub static CACHES: Hooks<fn()> = Hooks::none();
/// These drop frames that a reader could still get, so they come last.
pub static LAST_RESORTS: Hooks<fn()> = Hooks::none();

/// `ulimit -n`, which also limits the descriptors that this user has in flight.
pub fn descriptor_limit() -> usize {
    getrlimit(Resource::Nofile).current.map_or(usize::MAX, |limit| limit as usize)
}

pub fn empty_caches() {
    CACHES.all().for_each(|empty| empty());
}

/// Runs `work`, which spends nothing if it fails, and again after each way of making room.
#[inline]
pub fn retrying<T>(mut work: impl FnMut() -> Result<T>) -> Result<T> {
    let mut tries = 0;
    loop {
        match work() {
            Err(error) if error.kind == Kind::Resource && tries < 2 => make_room(tries),
            other => return other,
        }
        tries += 1;
    }
}

#[cold]
fn make_room(tries: usize) {
    LAST_RESORTS.all().filter(|_| tries > 0).for_each(|drop_frames| drop_frames());
    empty_caches();
}

/// For the service thread, which may not call the driver.
pub fn relieve_soon() {
    // Relaxed: it only keeps the threads from piling up.
    static IS_RUNNING: PerProcess<AtomicBool> = PerProcess::new();
    let is_running = IS_RUNNING.get_or(AtomicBool::default);
    let relieve = move || {
        exit::PROCESS.pass(empty_caches);
        is_running.store(false, Ordering::Relaxed);
    };
    if !is_running.swap(true, Ordering::Relaxed)
        && thread::spawn("cudashare-trim", relieve).is_err()
    {
        is_running.store(false, Ordering::Relaxed);
    }
}
