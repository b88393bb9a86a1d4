//! A thread that drops what may need the GIL, for deleters and the reaper, which must not wait for
//! it. It starts only where a lease has such an object to keep.

use std::time::Duration;

use super::KeepAlive;
use crate::Result;
use crate::os::{Mutex, PerProcess, Ticker, exit};

struct Dropper {
    queue: Mutex<Vec<KeepAlive>>,
    ticker: Ticker,
}

static DROPPER: PerProcess<Dropper> = PerProcess::new();

/// Hands what it keeps to the thread when it is dropped.
pub struct Deferred(&'static Dropper, Option<KeepAlive>);

impl Deferred {
    pub fn new(keep_alive: KeepAlive) -> Result<Self> {
        let chore = || {
            let due = std::mem::take(&mut *DROPPER.get()?.queue.lock());
            drop(due);
            None
        };
        let start = || Ticker::start("cudashare-drop", &exit::INTERPRETER, chore);
        let dropper = DROPPER
            .get_or_try(|| start().map(|ticker| Dropper { queue: Mutex::default(), ticker }))?;
        Ok(Self(dropper, Some(keep_alive)))
    }
}

impl Drop for Deferred {
    fn drop(&mut self) {
        self.0.queue.lock().extend(self.1.take());
        self.0.ticker.ring(Duration::ZERO);
    }
}
