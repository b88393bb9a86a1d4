//! The counter by which torch knows that an export is in use, and must not be freed.
//!
//! The producer sets it to 1, for one reader to subtract. A program may open one export many times,
//! so all of this process's leases on it share that one count, and no counter goes below 0.

use std::collections::{BTreeMap, BTreeSet};
use std::ffi::OsStr;
use std::fs::File;
use std::os::unix::ffi::OsStrExt;
use std::os::unix::fs::{FileExt, OpenOptionsExt};
use std::path::{Path, PathBuf};
use std::sync::{Arc, Weak};
use std::time::Duration;

use crate::Result;
use crate::cuda::Stream;
use crate::lease::Lease;
use crate::os::{Global, exit, now};

const HEADER: u64 = 64;
const SLOTS: u64 = 10_000;
/// An exiting process waits this long for its GPU work on exports, and else leaves them counted.
const MAX_WAIT: Duration = Duration::from_secs(2);

/// Where a counter lies: a file in `/dev/shm`, and a number. Torch never uses one twice.
#[derive(Clone, PartialEq, Eq, PartialOrd, Ord)]
pub struct CounterSlot(pub PathBuf, u64);

impl CounterSlot {
    pub fn new(name: &[u8], number: i64) -> Result<Self> {
        let file = name.strip_prefix(b"/").unwrap_or(name);
        if file.contains(&b'/') || !(0..SLOTS as i64).contains(&number) {
            bail!(
                BadToken,
                "ref_counter_handle {:?} with ref_counter_offset {number} is none of torch's \
                 counters. Pass the values of _share_cuda_() as they are.",
                String::from_utf8_lossy(name)
            );
        }
        Ok(Self(Path::new("/dev/shm").join(OsStr::from_bytes(file)), number as u64))
    }

    /// Like torch, it ignores a file that is missing or another user's, and takes no lock.
    fn update(&self, change: impl FnOnce(i64) -> Option<i64>) -> Option<()> {
        let flags = libc::O_NOFOLLOW | libc::O_NONBLOCK;
        let file = File::options().read(true).write(true).custom_flags(flags).open(&self.0).ok()?;
        file.metadata().ok().filter(|status| status.len() == HEADER + 8 * SLOTS)?;
        let (mut value, at) = ([0; 8], HEADER + 8 * self.1);
        file.read_exact_at(&mut value, at).ok()?;
        file.write_all_at(&change(i64::from_ne_bytes(value))?.to_ne_bytes(), at).ok()
    }

    fn release(&self) {
        self.update(|count| (count > 0).then(|| count - 1));
    }
}

#[derive(Default)]
struct Counts {
    /// The leases that share each count, by the serial numbers of their `Counter`s.
    held: BTreeMap<CounterSlot, BTreeMap<u64, Weak<Lease>>>,
    /// The slots in each file whose count from the producer we have taken.
    taken: BTreeMap<PathBuf, BTreeSet<u64>>,
    serial: u64,
}

static COUNTS: Global<Counts> = Global::new();

/// One lease's share in a count.
pub struct Counter(CounterSlot, u64);

impl Counter {
    /// If the producer's count is spent, this adds one, so that the memory is protected again.
    pub fn hold(slot: CounterSlot, lease: Weak<Lease>) -> Self {
        let counts = &mut *COUNTS.lock();
        if !counts.taken.contains_key(&slot.0) {
            counts.taken.retain(|file, _| file.exists());
        }
        let first = counts.taken.entry(slot.0.clone()).or_default().insert(slot.1);
        let leases = counts.held.entry(slot.clone()).or_default();
        if leases.is_empty() {
            slot.update(|count| count.checked_add(1).filter(|_| count == 0 || count > 0 && !first));
        }
        if counts.serial == 0 {
            exit::register(release_all);
        }
        counts.serial += 1;
        leases.insert(counts.serial, lease);
        Self(slot, counts.serial)
    }
}

impl Drop for Counter {
    fn drop(&mut self) {
        let held = &mut COUNTS.lock().held;
        if held.get_mut(&self.0).is_some_and(|all| all.remove(&self.1).is_some() && all.is_empty())
        {
            held.remove(&self.0);
            self.0.release();
        }
    }
}

/// Not `Deadline`, which would look for Python's signals after Python has ended.
fn wait_until(mut done: impl FnMut() -> bool) -> bool {
    let deadline = now() + MAX_WAIT.as_nanos() as u64;
    while !done() {
        if now() > deadline {
            return false;
        }
        std::thread::sleep(Duration::from_micros(200));
    }
    true
}

/// Waits until the counters of the tensors that have been dropped are released. A process that
/// will leave by `_exit` calls it last.
pub fn settle() {
    wait_until(|| {
        COUNTS.lock().held.values().flat_map(|all| all.values()).all(|l| l.strong_count() > 0)
    });
}

/// At exit, the tensors that are left will never be dropped.
extern "C" fn release_all() {
    settle();
    let held = std::mem::take(&mut COUNTS.lock().held);
    let leases: Vec<Arc<Lease>> =
        held.values().flat_map(|all| all.values()).filter_map(Weak::upgrade).collect();
    let mark = |stream: Stream| stream.mark(&stream.enter().ok()?).ok();
    let marks: Vec<_> = leases.iter().flat_map(|lease| lease.streams()).filter_map(mark).collect();
    if wait_until(|| marks.iter().all(|mark| !matches!(mark.has_passed(), Ok(false)))) {
        let finished = |(_, all): &(&CounterSlot, &BTreeMap<u64, Weak<Lease>>)| {
            all.values().all(|lease| lease.strong_count() > 0)
        };
        held.iter().filter(finished).for_each(|(slot, _)| slot.release());
    }
}
