//! One ordered stream for many processes.
#![allow(unsafe_code)]

use std::ffi::c_void;
use std::marker::PhantomData;
use std::sync::Arc;
use std::time::Duration;

use super::{Device, Stream, seconds};
use crate::Result;
use crate::cuda::{self, Gpu};
use crate::os::Local;
use crate::shared_stream::Member;
use crate::torch::stream::Switch;
use crate::wire::Name;

/// Gives the blocks of every process that uses this name the order of one stream.
///
/// ```
/// use cudashare::{Device, SharedStream, Stream, Tensor};
///
/// # let name = &format!("preprocess-{}", std::process::id());
/// let data = Tensor::from_slice(&[1.0f32; 4], &[2, 2], Device::Cpu)?;
/// let shared = SharedStream::join(name, Device::Cpu)?;
///
/// let block = shared.enter(data.stream(), None)?;
/// data.on(&block.stream())?.copy_from_slice(&[2.0f32; 4])?;
/// block.leave()?;
/// shared.synchronize(None)?;
/// # Ok::<(), cudashare::Error>(())
/// ```
pub struct SharedStream {
    member: Local<Arc<Member>>,
    gpu: Option<&'static Gpu>,
}

impl SharedStream {
    /// On the CPU, entering waits until the earlier blocks are finished.
    pub fn join(name: &str, device: Device) -> Result<Self> {
        let gpu = device.place()?.gpu();
        Ok(Self { member: Local::new(Member::join(Name::parse(name.as_bytes())?)?), gpu })
    }

    /// Begins a block once the present holder has left its own. The block's work follows every
    /// earlier block and what `outer` has so far, and the later work of `outer` follows the block.
    ///
    /// With [`Stream::torch`], the block's stream is torch's current one until it ends.
    pub fn enter(&self, outer: &Stream, timeout: impl Into<Option<Duration>>) -> Result<Block> {
        let member = self.member.get("stream")?;
        let picked = self.gpu.map(|gpu| outer.pick(gpu)).transpose()?;
        let stream = member.enter(self.gpu, picked.as_slice(), seconds(timeout))?;
        let mut block = Block {
            member: Some(Local::new(Arc::clone(member))),
            stream,
            outer: (picked, outer.clone()),
            switch: None,
            thread: PhantomData,
        };
        block.switch = stream.filter(|_| outer.is_torch()).map(Switch::to).transpose()?;
        Ok(block)
    }

    /// Waits until every block so far, in every process, has finished.
    pub fn synchronize(&self, timeout: impl Into<Option<Duration>>) -> Result<()> {
        self.member.get("stream")?.synchronize(seconds(timeout))
    }
}

/// A turn on a [`SharedStream`]. It ends when it is dropped.
#[must_use = "the block ends when this is dropped"]
pub struct Block {
    /// `None` once it has ended.
    member: Option<Local<Arc<Member>>>,
    stream: Option<cuda::Stream>,
    /// The outer stream, and what keeps it.
    outer: (Option<cuda::Stream>, Stream),
    switch: Option<Switch>,
    thread: PhantomData<*const ()>,
}

impl Block {
    /// The stream for the block's work.
    pub fn stream(&self) -> Stream {
        // SAFETY: a block's stream is never destroyed.
        let wrap =
            |stream: cuda::Stream| unsafe { Stream::on_gpu(stream.gpu, stream.handle(), ()) };
        self.stream.map(wrap).unwrap_or_default()
    }

    /// That stream as a `CUstream`, which is null on the CPU.
    pub fn raw_stream(&self) -> *mut c_void {
        self.stream.map_or(0, cuda::Stream::handle) as _
    }

    /// Ends the block, and reports what dropping it would not.
    pub fn leave(mut self) -> Result<()> {
        self.end()
    }

    fn end(&mut self) -> Result<()> {
        self.switch = None;
        // A child that was forked inside a block is not in it.
        let member = self.member.take().and_then(|member| member.into_inner("stream").ok());
        member.map_or(Ok(()), |member| member.leave(self.outer.0.as_slice()))
    }
}

impl Drop for Block {
    fn drop(&mut self) {
        let _ = self.end();
    }
}
