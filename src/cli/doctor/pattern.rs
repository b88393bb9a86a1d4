//! Memory on each route, with known bytes in it.
#![allow(unsafe_code)]

use crate::Result;
use crate::cuda::memory::{allocate_for_good, download, upload};
use crate::cuda::{Place, Stream};
use crate::share::{self, ShareOptions};
use crate::tensor::{self, LocalValue, Storage, Untyped, ViewHandle};
use crate::wire::{Dtype, Layout, TokenOrName};

const SIZE: usize = 1 << 16;

pub const BYTES: Untyped = Untyped(&|gpu| Ok(Stream::legacy(gpu)));

/// What the owner writes, and what the reader writes over it. Neither has a zero.
#[derive(Clone, Copy)]
pub enum TestPattern {
    Question = 3,
    Answer = 7,
}

impl TestPattern {
    fn bytes(self) -> Vec<u8> {
        (0..SIZE).map(|at| (at * self as usize % 251 + 1) as u8).collect()
    }
}

/// `SIZE` writable bytes, and what keeps them alive.
pub struct TestMemory {
    place: Place,
    address: usize,
    _view: Option<ViewHandle>,
}

impl TestMemory {
    fn of(view: ViewHandle) -> Result<Self> {
        if view.range.len() != SIZE || view.is_readonly() {
            bail!(Protocol, "the other process is not a doctor of this kind. Choose another name.");
        }
        Ok(Self { place: view.place, address: view.range.start, _view: Some(view) })
    }

    /// Shares a new buffer that holds the question. `legacy` asks for the `ipc` route.
    pub fn share(place: Place, legacy: bool) -> Result<(Self, String)> {
        let layout = Layout::new(Dtype::BYTE, &[SIZE as i64], None);
        let buffer = match place.gpu().filter(|_| legacy) {
            Some(gpu) => {
                Self { place, address: allocate_for_good(&gpu.enter()?, SIZE)?, _view: None }
            }
            None => Self::of(tensor::empty(layout.clone(), place, &BYTES)?.views.remove(0))?,
        };
        buffer.write(TestPattern::Question)?;
        // SAFETY: the allocation is never freed, or else the export finds its view and keeps it.
        let storage =
            unsafe { Storage::new(place, buffer.address..buffer.address + SIZE, Box::new(())) };
        Ok((buffer, token(LocalValue::single(layout, storage))?))
    }

    pub fn open(token: &str, timeout: f64) -> Result<Self> {
        let view =
            share::open(&TokenOrName::parse(token.as_bytes())?, Some(timeout), &BYTES)?.views.pop();
        Self::of(view.ok_or_else(|| error!(Protocol, "the other process sent no memory"))?)
    }

    pub fn write(&self, pattern: TestPattern) -> Result<()> {
        let bytes = pattern.bytes();
        // SAFETY: the buffer has that many writable bytes.
        unsafe {
            match self.place {
                Place::Gpu(gpu) => upload(&gpu.enter()?, self.address, &bytes)?,
                Place::Host => (self.address as *mut u8).copy_from(bytes.as_ptr(), SIZE),
            }
        }
        Ok(())
    }

    /// `who` names the process that should have written the pattern.
    pub fn expect(&self, pattern: TestPattern, who: &str) -> Result<()> {
        let mut bytes = vec![0; SIZE];
        // SAFETY: the buffer has that many bytes.
        unsafe {
            match self.place {
                Place::Gpu(gpu) => download(&gpu.enter()?, self.address, &mut bytes)?,
                Place::Host => bytes.as_mut_ptr().copy_from(self.address as *const u8, SIZE),
            }
        }
        if bytes != pattern.bytes() {
            let seen = if bytes.iter().all(|&byte| byte == 0) { "zeros" } else { "other bytes" };
            bail!(
                Cuda,
                "the memory opens, but holds {seen} in place of what {who} wrote. This driver or \
                 virtual GPU does not really share it: update the driver, or use another route."
            );
        }
        Ok(())
    }
}

/// A token for one open.
pub fn token(value: LocalValue) -> Result<String> {
    let options = ShareOptions { readers: Some(1), ttl: None, copy: Some(false), readonly: false };
    Ok(share::share(None, value, options, BYTES.0)?.text())
}
