//! Background threads.
#![allow(unsafe_code)]

use std::mem::MaybeUninit;
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering};
use std::thread::{self, Thread};
use std::time::Duration;

use super::exit::Gate;
use crate::{Doing, Result};

/// Starts a thread that takes no signals, so that they reach the program's own threads.
pub fn spawn(name: &str, body: impl FnOnce() + Send + 'static) -> Result<Thread> {
    let (mut all, mut before) = (MaybeUninit::uninit(), MaybeUninit::uninit());
    // SAFETY: `sigfillset` initialises `all`, and `pthread_sigmask` initialises `before`.
    unsafe {
        libc::sigfillset(all.as_mut_ptr());
        libc::pthread_sigmask(libc::SIG_SETMASK, all.as_ptr(), before.as_mut_ptr());
    }
    let started = thread::Builder::new().name(name.into()).spawn(body);
    // SAFETY: `before` was initialised above.
    unsafe { libc::pthread_sigmask(libc::SIG_SETMASK, before.as_ptr(), std::ptr::null_mut()) };
    Ok(started.doing("start a thread")?.thread().clone())
}

/// A thread that does a chore on a timer of the chore's choosing, until its gate closes.
pub struct Ticker {
    thread: Thread,
    /// How long the thread means to sleep, in microseconds.
    sleep: Arc<AtomicU64>,
}

impl Ticker {
    /// `chore` returns the time until its next turn, or `None` to wait for [`Ticker::ring`].
    /// It must read its work under a lock that those who ring have held before ringing.
    pub fn start(
        name: &str,
        gate: &'static Gate,
        mut chore: impl FnMut() -> Option<Duration> + Send + 'static,
    ) -> Result<Self> {
        let sleep = Arc::new(AtomicU64::new(u64::MAX));
        let planned = Arc::clone(&sleep);
        let thread = spawn(name, move || {
            loop {
                // Relaxed: the chore's lock orders this before the load of a ringer that it missed.
                planned.store(u64::MAX, Ordering::Relaxed);
                match gate.pass(&mut chore) {
                    Some(Some(delay)) => {
                        planned.store(delay.as_micros() as u64, Ordering::Relaxed);
                        thread::park_timeout(delay);
                    }
                    Some(None) => thread::park(),
                    None => return,
                }
            }
        })?;
        Ok(Self { thread, sleep })
    }

    /// Has the chore run within `delay`. It makes no system call if that is already the plan.
    pub fn ring(&self, delay: Duration) {
        if u128::from(self.sleep.load(Ordering::Relaxed)) > delay.as_micros() {
            self.thread.unpark();
        }
    }
}
