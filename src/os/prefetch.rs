//! Asks for a cache line early. A line that another core has written takes about as long to come
//! as all of our own work on a frame, so several are fetched at once. These are only hints.
#![allow(unsafe_code)]

#[cfg(target_arch = "x86_64")]
macro_rules! hint {
    ($instruction:literal, $place:expr) => {
        // SAFETY: a prefetch changes nothing that a program can see, and never faults.
        unsafe {
            let address = std::ptr::from_ref($place);
            std::arch::asm!($instruction, in(reg) address, options(nostack, preserves_flags));
        }
    };
}

#[cfg(not(target_arch = "x86_64"))]
macro_rules! hint {
    ($instruction:literal, $place:expr) => {
        let _ = $place;
    };
}

#[inline]
pub fn to_read<T>(place: &T) {
    hint!("prefetcht0 [{}]", place);
}

#[inline]
pub fn to_write<T>(place: &T) {
    hint!("prefetchw [{}]", place);
}
