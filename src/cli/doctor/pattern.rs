//! Memory on each route, with known bytes in it.
#![allow(unsafe_code)]

use crate::cuda::{Place, PlainMemory};
use crate::{Device, Layout, Result, Stream, Tensor};

const SIZE: usize = 1 << 16;

/// What the owner writes, and what the reader writes over it. Neither has a zero.
#[derive(Clone, Copy)]
pub enum TestPattern {
    Question = 3,
    Answer = 7,
}

impl TestPattern {
    pub fn bytes(self) -> Vec<u8> {
        (0..SIZE).map(|at| (at * self as usize % 251 + 1) as u8).collect()
    }

    /// `who` names the process that should have written it.
    pub fn expect(self, memory: &Tensor, who: &str) -> Result<()> {
        if memory.len() != SIZE || memory.is_readonly() {
            bail!(Protocol, "the other process is not a doctor of this kind. Choose another name.");
        }
        let bytes = memory.to_vec::<u8>()?;
        if bytes != self.bytes() {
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

/// New memory that holds the question. `legacy` asks for the `ipc` route.
pub fn question(place: Place, legacy: bool) -> Result<Tensor> {
    let layout = Layout::of::<u8>(&[SIZE as i64]);
    let memory = match place.gpu().filter(|_| legacy) {
        Some(gpu) => {
            let memory = PlainMemory::new(&gpu.enter()?, SIZE)?;
            let address = memory.range.start as _;
            // SAFETY: the tensor keeps the allocation.
            unsafe { Tensor::from_device_pointer(address, layout, memory, &Stream::default()) }
        }
        None => Tensor::empty(layout, Device::of(place)),
    }?;
    memory.copy_from_slice(&TestPattern::Question.bytes()).map(|()| memory)
}
