//! Memory whose amount a user or a peer chose. Rust aborts when an allocation fails, and PyO3
//! panics, so a call asks here first.
//!
//! One large allocation is simply tried. For many small ones, of which some are Python's or
//! torch's, the kernel is asked whether it would give their sum. That answer is as good as
//! reserving it, unless another thread takes the room meanwhile.
#![allow(unsafe_code)]

use std::ptr::null_mut;

use rustix::mm::{MapFlags, ProtFlags, mmap_anonymous, munmap};

use crate::{Error, Result};

/// Less than this is taken without asking, as any call's own few allocations are.
const STEP: usize = 1 << 20;
/// Allocators grow in steps. Off the main thread, glibc maps this much to align a new heap.
const SPARE_ON_THREAD: usize = 128 << 20;
const SPARE: usize = 4 << 20;

#[cold]
pub fn shortage(bytes: usize) -> Error {
    error!(
        Resource,
        "this value needs {bytes} more bytes of memory, which this process cannot get. Free some, \
         raise its limit (`ulimit -v`), or use a smaller value."
    )
}

/// Fails unless that much more could be allocated now, in pieces of any size.
#[inline]
pub fn ensure(bytes: usize) -> Result<()> {
    if bytes < STEP {
        return Ok(());
    }
    let is_main = rustix::thread::gettid() == rustix::process::getpid();
    confirm(bytes.saturating_add(if is_main { SPARE } else { SPARE_ON_THREAD }))
}

/// For the rest of what [`ensure`] has allowed, so it asks for nothing to spare.
#[inline]
pub fn confirm(bytes: usize) -> Result<()> {
    if bytes < STEP {
        return Ok(());
    }
    // Writable and private, so that it counts against every limit that the heap does.
    let access = ProtFlags::READ | ProtFlags::WRITE;
    // SAFETY: the mapping is new, and nothing else learns of it.
    let mapped = unsafe {
        mmap_anonymous(null_mut(), bytes, access, MapFlags::PRIVATE)
            .and_then(|at| munmap(at, bytes))
    };
    mapped.map_err(|_| shortage(bytes))
}

/// Keeps room ahead of work that allocates as it goes.
#[derive(Default)]
pub struct Meter(usize);

impl Meter {
    /// Counts what one item takes. `ahead` is the most that growing lists may take at once.
    #[inline]
    pub fn count(&mut self, bytes: usize, ahead: usize) -> Result<()> {
        self.0 = self.0.saturating_add(bytes);
        if self.0 < STEP {
            return Ok(());
        }
        self.0 = 0;
        ensure(STEP + ahead)
    }
}

/// An empty list with room for exactly that many items.
pub fn list<T>(count: usize) -> Result<Vec<T>> {
    let mut list = Vec::new();
    list.try_reserve_exact(count).map_err(|_| shortage(count.saturating_mul(size_of::<T>())))?;
    Ok(list)
}

pub fn copy(bytes: &[u8]) -> Result<Vec<u8>> {
    let mut copy = list(bytes.len())?;
    copy.extend_from_slice(bytes);
    Ok(copy)
}
