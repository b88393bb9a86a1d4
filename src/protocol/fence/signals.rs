//! The owner's side: rents a word for each write, and takes it back once the write has landed.

use std::collections::VecDeque;

use super::{FencePage, Progress, word};
use crate::Result;
use crate::cuda::{Event, Gpu, Scope, Stream};
use crate::os::{Deadline, Mutex};
use crate::wire::{FENCE_WORDS, Fence, PeerId};

#[derive(Default)]
struct Rentals {
    /// Words with the last value that landed in them.
    free: Vec<Fence>,
    pending: VecDeque<(Fence, &'static Gpu)>,
    /// Words from here up have never been rented.
    fresh: u32,
}

impl Rentals {
    /// Takes back the words of writes that have landed. A failed word is never used again.
    fn collect(&mut self, page: &FencePage) {
        self.pending.retain(|&(fence, _)| {
            let progress = page.progress(fence);
            self.free.extend((progress == Progress::Finished).then_some(fence));
            progress == Progress::Pending
        });
    }

    fn rent(&mut self, page: &FencePage) -> Option<Fence> {
        let oldest = self.pending.front().map(|&(fence, _)| page.progress(fence));
        let exhausted = self.fresh as usize == FENCE_WORDS;
        if self.free.is_empty() && (exhausted || oldest != Some(Progress::Pending)) {
            self.collect(page);
        }
        if self.free.is_empty() && !exhausted {
            self.free.push(Fence { word: self.fresh, value: 0 });
            self.fresh += 1;
        }
        let Fence { word, value } = self.free.pop()?;
        Some(Fence { word, value: word::rent(page.word(word), value) })
    }
}

pub struct OwnFences {
    pub page: FencePage,
    rentals: Mutex<Rentals>,
}

impl OwnFences {
    pub fn create(owner: PeerId) -> Result<Self> {
        Ok(Self { page: FencePage::create(owner)?, rentals: Mutex::default() })
    }

    /// A fence that passes when the stream's work so far has finished. Its write is enqueued
    /// before anyone learns of it, so a wait on it never depends on a call of this process again.
    pub fn signal(&self, scope: &Scope, stream: Stream) -> Result<Fence> {
        let rent = || Ok(self.rentals.lock().rent(&self.page));
        let fence = Deadline::FOREVER.until(rent)?.expect("it waits for ever");
        let written = self.page.write(scope, stream, fence);
        let mut rentals = self.rentals.lock();
        match written {
            Ok(()) => rentals.pending.push_back((fence, stream.gpu)),
            Err(_) => rentals.free.push(Fence { value: fence.value - 1, ..fence }),
        }
        written.map(|()| fence)
    }

    /// With nothing to wait for there is no fence, and neither side's GPU queue is touched.
    pub fn signal_unless_idle(&self, stream: Stream) -> Result<Option<Fence>> {
        let scope = stream.enter()?;
        (!stream.is_idle(&scope)?).then(|| self.signal(&scope, stream)).transpose()
    }

    /// Fails the fences of a context that has faulted, whose writes will never run. Returns
    /// whether any fence is still pending.
    pub fn fail_faulted(&self) -> bool {
        let mut gpus: Vec<&'static Gpu> = {
            let mut rentals = self.rentals.lock();
            rentals.collect(&self.page);
            rentals.pending.iter().map(|&(_, gpu)| gpu).collect()
        };
        gpus.sort_by_key(|gpu| gpu.ordinal);
        gpus.dedup();
        for &gpu in gpus.iter().filter(|gpu| Event::context_has_faulted(gpu)) {
            let rentals = self.rentals.lock();
            let lost = rentals.pending.iter().filter(|(_, on)| *on == gpu);
            lost.for_each(|(fence, _)| word::fail(self.page.word(fence.word)));
        }
        !gpus.is_empty()
    }
}
