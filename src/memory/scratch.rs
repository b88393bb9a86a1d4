//! CPU memory that data passes through on its way to or from another library.
//!
//! Pinning costs a millisecond for each megabyte, more than twenty copies do, and unpinning stalls
//! the process. So unlike a pooled segment, this outlasts a pause: it goes only to make way for
//! another size.

use std::sync::Arc;
use std::time::Duration;

use super::pool::possible;
use crate::Result;
use crate::cuda::{Gpu, Registration};
use crate::os::{Global, Mmap, now, pages};

const SMALLEST: usize = 64 << 10;
/// What has gone unused for this long is freed when new memory is needed.
const STALE: Duration = Duration::from_secs(10);

struct Pages {
    map: Arc<Mmap>,
    registration: Option<Registration>,
}

/// With the time of their last use, the latest last.
static SPARE: Global<Vec<(Pages, u64)>> = Global::new();

/// Dropping it frees it for the next user at once, so GPU work on it must have finished.
pub struct Scratch(Option<Pages>);

impl Scratch {
    /// At least `size` bytes with any contents. They are pinned for a GPU, if it can pin.
    pub fn take(size: usize, gpu: Option<&'static Gpu>) -> Result<Self> {
        let size = possible(size)?.max(SMALLEST);
        // Four sizes to each doubling.
        let size = size.next_multiple_of(size.next_power_of_two() / 8);
        let mut pages = Self::reuse(size).map_or_else(|| Self::create(size), Ok)?;
        if let (Some(gpu), None) = (gpu, &pages.registration) {
            pages.registration = Registration::new(&gpu.enter()?, Arc::clone(&pages.map))?;
        }
        Ok(Self(Some(pages)))
    }

    fn reuse(size: usize) -> Option<Pages> {
        let mut spare = SPARE.lock();
        let fits = |(pages, _): &(Pages, u64)| (size..=2 * size).contains(&pages.map.size());
        spare.iter().rposition(fits).map(|at| spare.remove(at).0)
    }

    fn create(size: usize) -> Result<Pages> {
        let limit = now().saturating_sub(STALE.as_nanos() as u64);
        // Collected first, since unpinning must not happen under the lock.
        let stale: Vec<_> = SPARE.lock().extract_if(.., |(_, used)| *used < limit).collect();
        drop(stale);
        let map = Mmap::new(&pages::create("cudashare-scratch", size)?, 0, size, true)?;
        Ok(Pages { map: Arc::new(map), registration: None })
    }

    /// Frees all that is not in use. It may stall the process.
    pub fn free_spare() {
        let _unpinned_outside_the_lock = std::mem::take(&mut *SPARE.lock());
    }

    pub fn address(&self) -> usize {
        self.0.as_ref().expect("only `drop` takes it").map.address()
    }
}

impl Drop for Scratch {
    fn drop(&mut self) {
        SPARE.lock().extend(self.0.take().map(|pages| (pages, now())));
    }
}
