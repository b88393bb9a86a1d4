//! A forked child starts afresh: it closes our descriptors and forgets our state.
//!
//! The parent's threads do not exist in the child, and its locks may be held for good. So the
//! child touches nothing that it inherited, and builds new state if it uses cudashare itself.
#![allow(unsafe_code)]

use std::cell::Cell;
use std::collections::BTreeSet;
use std::os::fd::{AsFd, BorrowedFd, IntoRawFd, OwnedFd, RawFd};
use std::ptr;
use std::sync::atomic::{AtomicBool, AtomicPtr, AtomicU32, Ordering};
use std::sync::{MutexGuard, OnceLock};

use super::Mutex;

/// Changes only in a child that has one thread, so relaxed accesses are enough.
static FORKS: AtomicU32 = AtomicU32::new(0);
/// Raised on both sides of each fork that this process makes. Relaxed: a value that a child can
/// reach was handed to the forking thread, which orders the two.
static FORKINGS: AtomicU32 = AtomicU32::new(0);
static OPEN: Mutex<BTreeSet<RawFd>> = Mutex::new(BTreeSet::new());

thread_local! {
    static ACROSS_FORK: Cell<Option<MutexGuard<'static, BTreeSet<RawFd>>>> = const { Cell::new(None) };
}

extern "C" fn before_fork() {
    FORKINGS.fetch_add(1, Ordering::Relaxed);
    ACROSS_FORK.set(Some(OPEN.lock()));
}

extern "C" fn in_parent() {
    FORKINGS.fetch_add(1, Ordering::Relaxed);
    ACROSS_FORK.take();
}

extern "C" fn in_child() {
    FORKS.fetch_add(1, Ordering::Relaxed);
    if let Some(mut open) = ACROSS_FORK.take() {
        for fd in std::mem::take(&mut *open) {
            // SAFETY: an `Fd` owns it, and an `Fd` from before the fork never closes it again.
            unsafe { libc::close(fd) };
        }
    }
}

/// A number that changes when this process forks, once it has a descriptor of ours.
pub fn forkings() -> u32 {
    FORKINGS.load(Ordering::Relaxed)
}

/// Tells the process that made something from its forked children.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
struct Epoch(u32);

impl Epoch {
    fn now() -> Self {
        static HOOKED: AtomicBool = AtomicBool::new(false);
        // Relaxed: the flag only picks who registers the handlers.
        if !HOOKED.load(Ordering::Relaxed) && !HOOKED.swap(true, Ordering::Relaxed) {
            // SAFETY: the handlers live for ever, since the library is linked with `nodelete`.
            unsafe { libc::pthread_atfork(Some(before_fork), Some(in_parent), Some(in_child)) };
        }
        Self(FORKS.load(Ordering::Relaxed))
    }

    fn is_current(self) -> bool {
        self.0 == FORKS.load(Ordering::Relaxed)
    }
}

/// A value that a forked child can neither use nor drop.
#[derive(Clone)]
pub struct Local<T> {
    value: Option<T>,
    epoch: Epoch,
}

impl<T> Local<T> {
    pub fn new(value: T) -> Self {
        Self { value: Some(value), epoch: Epoch::now() }
    }

    /// `what` names it in the error, which only a forked child gets.
    pub fn get(&self, what: &str) -> crate::Result<&T> {
        self.live().ok_or_else(|| {
            error!(Unsupported, "this {what} was inherited through fork. Make one in this process.")
        })
    }

    /// Even in a forked child, which may only read plain fields of it.
    pub fn peek(&self) -> &T {
        self.value.as_ref().expect("only its end takes it")
    }

    pub fn live(&self) -> Option<&T> {
        self.value.as_ref().filter(|_| self.epoch.is_current())
    }

    pub fn get_mut(&mut self) -> Option<&mut T> {
        self.value.as_mut().filter(|_| self.epoch.is_current())
    }

    pub fn into_inner(mut self, what: &str) -> crate::Result<T> {
        self.get(what)?;
        Ok(self.value.take().expect("`get` has found it"))
    }
}

impl<T> Drop for Local<T> {
    fn drop(&mut self) {
        if !self.epoch.is_current() {
            std::mem::forget(self.value.take());
        }
    }
}

/// A lazy static that a forked child makes anew. It is never dropped.
pub struct PerProcess<T: 'static>(AtomicPtr<Instance<T>>);

struct Instance<T> {
    epoch: Epoch,
    value: OnceLock<T>,
    making: Mutex<()>,
}

impl<T: Send + Sync> PerProcess<T> {
    #[allow(clippy::new_without_default)]
    pub const fn new() -> Self {
        Self(AtomicPtr::new(ptr::null_mut()))
    }

    fn slot(&self) -> &'static Instance<T> {
        // Acquire pairs with the exchange in `replace`, which publishes the box.
        let seen = self.0.load(Ordering::Acquire);
        // SAFETY: the pointer is null or a leaked box.
        let current = unsafe { seen.as_ref() }.filter(|slot| slot.epoch.is_current());
        current.unwrap_or_else(|| self.replace(seen))
    }

    #[cold]
    fn replace(&self, stale: *mut Instance<T>) -> &'static Instance<T> {
        let new = Instance { epoch: Epoch::now(), value: OnceLock::new(), making: Mutex::new(()) };
        let new = Box::into_raw(Box::new(new));
        if self.0.compare_exchange(stale, new, Ordering::Release, Ordering::Relaxed).is_err() {
            // SAFETY: it lost the race, so no one else has seen it.
            drop(unsafe { Box::from_raw(new) });
        }
        self.slot()
    }

    pub fn get(&self) -> Option<&'static T> {
        self.slot().value.get()
    }

    pub fn get_or(&self, make: impl FnOnce() -> T) -> &'static T {
        self.slot().value.get_or_init(make)
    }

    /// A failure is not kept, so the next call tries again.
    pub fn get_or_try<E>(&self, make: impl FnOnce() -> Result<T, E>) -> Result<&'static T, E> {
        if let Some(value) = self.get() {
            return Ok(value);
        }
        self.make(make)
    }

    #[cold]
    fn make<E>(&self, make: impl FnOnce() -> Result<T, E>) -> Result<&'static T, E> {
        let _making = self.slot().making.lock();
        self.get().map_or_else(|| make().map(|value| self.get_or(|| value)), Ok)
    }
}

/// An owned descriptor that a forked child does not keep. A copy in the child would hide the
/// parent's death from its peers, or pin GPU memory.
#[derive(Debug)]
pub struct Fd {
    raw: RawFd,
    epoch: Epoch,
}

impl Fd {
    /// Runs `open`, which must not block, with `fork` held off.
    pub fn open<E>(open: impl FnOnce() -> Result<OwnedFd, E>) -> Result<Self, E> {
        Self::open_with(|adopt| open().map(adopt))
    }

    /// Like [`Fd::open`] for any number of descriptors. `open` must not drop an `Fd`.
    pub fn open_with<T>(open: impl FnOnce(&mut dyn FnMut(OwnedFd) -> Self) -> T) -> T {
        let epoch = Epoch::now();
        let mut all = OPEN.lock();
        open(&mut |fd| {
            let raw = fd.into_raw_fd();
            all.insert(raw);
            Self { raw, epoch }
        })
    }
}

impl AsFd for Fd {
    fn as_fd(&self) -> BorrowedFd<'_> {
        // SAFETY: it is open until `self` is dropped. A child never reaches inherited state.
        unsafe { BorrowedFd::borrow_raw(self.raw) }
    }
}

impl Drop for Fd {
    fn drop(&mut self) {
        if self.epoch.is_current() {
            OPEN.lock().remove(&self.raw);
            // SAFETY: we own it. Closing can be slow for GPU memory, so the lock is not held.
            unsafe { libc::close(self.raw) };
        }
    }
}

/// State under a lock, which starts empty in each process.
pub type Global<T> = PerProcess<Mutex<T>>;

impl<T: Default + Send> Global<T> {
    pub fn lock(&self) -> MutexGuard<'static, T> {
        self.get_or(Mutex::default).lock()
    }
}
