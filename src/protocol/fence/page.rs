//! A process's page of fence words, as its owner or a reader has it mapped.

use std::collections::BTreeMap;
use std::sync::atomic::AtomicU64;
use std::sync::{Arc, Weak};

use super::{Progress, word};
use crate::cuda::{DeviceWord, Gpu, Registration, Scope, Stream};
use crate::os::{Deadline, Fd, Global, Mmap, Mutex, pages};
use crate::wire::{FENCE_WORDS, Fence, PeerId};
use crate::{Error, Result};

const BYTES: usize = FENCE_WORDS * 8;

static FILES: Global<BTreeMap<PeerId, Weak<Fd>>> = Global::new();

/// The file of that process's page, if we have it mapped.
pub fn file_of(owner: PeerId) -> Option<Arc<Fd>> {
    FILES.lock().get(&owner)?.upgrade()
}

pub struct FencePage {
    pub file: Arc<Fd>,
    map: Arc<Mmap>,
    /// Made when a stream first needs it. Nothing that releases a wait takes this lock.
    registration: Mutex<Option<Registration>>,
}

impl FencePage {
    pub fn create(owner: PeerId) -> Result<Self> {
        Self::open(owner, pages::create("cudashare-fences", BYTES)?)
    }

    pub fn open(owner: PeerId, file: Fd) -> Result<Self> {
        let map = Arc::new(Mmap::new(&file, 0, BYTES, true)?.not_inherited()?);
        let file = Arc::new(file);
        let mut files = FILES.lock();
        files.retain(|_, file| file.strong_count() > 0);
        let shared = files.entry(owner).or_insert_with(|| Arc::downgrade(&file));
        let file = shared.upgrade().unwrap_or_else(|| {
            *shared = Arc::downgrade(&file);
            file
        });
        Ok(Self { file, map, registration: Mutex::default() })
    }

    pub fn word(&self, index: u32) -> &AtomicU64 {
        &self.map.cells()[index as usize]
    }

    pub fn progress(&self, fence: Fence) -> Progress {
        word::progress(self.word(fence.word), fence.value)
    }

    /// Pending while any is, and else failed if any has.
    pub fn progress_of_all(&self, fences: impl Iterator<Item = Fence>) -> Progress {
        fences.map(|fence| self.progress(fence)).fold(Progress::Finished, |all, one| {
            if all == Progress::Pending || one == Progress::Finished { all } else { one }
        })
    }

    /// Releases every stream that waits, or will wait, for a dead owner. It makes no CUDA call.
    pub fn fail_all(&self) {
        self.map.cells().iter().for_each(word::fail);
    }

    /// Whether a reader has seen the owner die. The last word is the last that a fence would get.
    pub fn has_failed_all(&self) -> bool {
        self.progress(Fence { word: FENCE_WORDS as u32 - 1, value: u64::MAX }) == Progress::Failed
    }

    /// The fence's word as that GPU addresses it, if its streams can use one. Only the first call
    /// for a GPU calls the driver.
    pub fn locate(&self, gpu: &'static Gpu, fence: Fence) -> Result<Option<DeviceWord>> {
        if !gpu.reaches_fences() {
            return Ok(None);
        }
        let mut slot = self.registration.lock();
        if slot.is_none() {
            *slot = Registration::new(&gpu.enter()?, Arc::clone(&self.map))?;
        }
        slot.as_mut().map(|registration| registration.word(gpu, fence.word as usize)).transpose()
    }

    /// Has the fence pass when the stream's work so far has finished.
    pub(super) fn write(&self, scope: &Scope, stream: Stream, fence: Fence) -> Result<()> {
        if let Some(word) = self.locate(scope.gpu, fence)?
            && stream.write_word(scope, word, fence.value)?
        {
            return Ok(());
        }
        let map = Arc::clone(&self.map);
        stream.call_back(scope, move || word::land(&map.cells()[fence.word as usize], fence.value))
    }

    /// Puts the stream's later work behind the fence, whose `word` has been located. Where the
    /// stream cannot wait, this thread does.
    pub fn precede(
        &self,
        stream: Stream,
        (fence, word): (Fence, Option<DeviceWord>),
        deadline: Deadline,
    ) -> Result<()> {
        match word {
            Some(word) if stream.wait_word(&stream.gpu.enter()?, word, fence.value)? => Ok(()),
            _ => self.wait(fence, deadline),
        }
    }

    #[cold]
    fn wait(&self, fence: Fence, deadline: Deadline) -> Result<()> {
        let is_over = || Ok(Some(self.progress(fence)).filter(|&now| now != Progress::Pending));
        match deadline.until(is_over)? {
            Some(Progress::Finished) => Ok(()),
            Some(_) => Err(incomplete()),
            None => bail!(
                Timeout,
                "the owner's GPU work on this value did not finish in time. This driver lacks host \
                 registration or 64-bit stream operations, so the call waits in place of its \
                 stream. It has not spent anything: try again, or give a longer timeout."
            ),
        }
    }
}

/// What a fence that has failed means for its value.
pub fn incomplete() -> Error {
    error!(
        PeerDied,
        "the process that shared this value died, or its GPU work faulted, before the value was \
         finished. Its contents are incomplete: discard it."
    )
}
