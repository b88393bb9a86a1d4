//! With the `trace` feature, notes when each step of a call ends, for `benches/steps.py`.
//! Without it, `step` is nothing.

/// The time since this thread's last step belongs to `_name`.
#[inline(always)]
pub fn step(_name: &'static str) {
    #[cfg(feature = "trace")]
    noted::step(_name);
}

#[cfg(feature = "trace")]
#[allow(unsafe_code)]
pub mod noted {
    use std::alloc::{GlobalAlloc, Layout, System};
    use std::cell::{Cell, RefCell};

    use crate::os::deadline::now;

    const MAX_STEPS: usize = 4096;

    /// Its name, when it ended, and the core's allocations during it.
    pub type TracedStep = (&'static str, u64, u32);

    thread_local! {
        static STEPS: RefCell<Vec<TracedStep>> = RefCell::new(Vec::with_capacity(MAX_STEPS));
        static ALLOCATIONS: Cell<u32> = const { Cell::new(0) };
    }

    struct Counting;

    #[global_allocator]
    static ALLOCATOR: Counting = Counting;

    // SAFETY: it hands every call on to the system's allocator.
    unsafe impl GlobalAlloc for Counting {
        unsafe fn alloc(&self, layout: Layout) -> *mut u8 {
            ALLOCATIONS.set(ALLOCATIONS.get().wrapping_add(1));
            // SAFETY: the caller's promise.
            unsafe { System.alloc(layout) }
        }

        unsafe fn dealloc(&self, address: *mut u8, layout: Layout) {
            // SAFETY: the caller's promise.
            unsafe { System.dealloc(address, layout) }
        }
    }

    pub(super) fn step(name: &'static str) {
        let _ = STEPS.try_with(|steps| {
            let mut steps = steps.borrow_mut();
            if steps.len() < MAX_STEPS {
                steps.push((name, now(), ALLOCATIONS.take()));
            }
        });
    }

    /// This thread's steps since the last call.
    pub fn take() -> Vec<TracedStep> {
        let steps = STEPS.with_borrow_mut(|steps| steps.split_off(0));
        ALLOCATIONS.set(0);
        steps
    }
}
