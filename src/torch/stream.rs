//! Torch's current stream. It is read here and not in the shim, because tensors that were made
//! through DLPack, with no shim, need it too.
#![allow(unsafe_code)]

use std::ffi::c_void;
use std::marker::PhantomData;

use super::loaded_symbol;
use crate::Result;
use crate::cuda::{Gpu, Stream};
use crate::os::PerProcess;
use crate::tensor::{Claim, ViewHandle};

/// `c10::cuda::CUDAStream`: a device's type and ordinal, a byte each, and an id, in two registers.
#[derive(Clone, Copy)]
#[repr(C)]
pub struct TorchStream([u64; 2]);

struct Calls {
    current: unsafe extern "C" fn(i8) -> TorchStream,
    handle: unsafe extern "C" fn(&TorchStream) -> usize,
    external: unsafe extern "C" fn(usize, i8) -> TorchStream,
    set_current: unsafe extern "C" fn(TorchStream),
}

static CALLS: PerProcess<Calls> = PerProcess::new();

fn find() -> Result<Calls> {
    let symbol = |name| {
        loaded_symbol("libc10_cuda.so", name).ok_or_else(|| {
            error!(
                Unsupported,
                "this torch's current stream cannot be read: libc10_cuda.so is not loaded, or \
                 lacks {name}. Use a CUDA build of torch, or pass stream= yourself."
            )
        })
    };
    let current = symbol("_ZN3c104cuda20getCurrentCUDAStreamEa")?;
    let handle = symbol("_ZNK3c104cuda10CUDAStream6streamEv")?;
    let external = symbol("_ZN3c104cuda21getStreamFromExternalEP11CUstream_sta")?;
    let set_current = symbol("_ZN3c104cuda20setCurrentCUDAStreamENS0_10CUDAStreamE")?;
    let all = [current, handle, external, set_current];
    // SAFETY: the mangled names fix the signatures, and `Calls` is four function pointers.
    Ok(unsafe { std::mem::transmute::<[*mut c_void; 4], Calls>(all) })
}

/// Call it only once torch has initialised its CUDA. After that it cannot throw.
pub fn current(gpu: &'static Gpu) -> Result<Stream> {
    let calls = CALLS.get_or_try(find)?;
    // SAFETY: the ordinal is one of the driver's, and torch never destroys its own streams.
    // Whoever makes an external one current keeps it, as torch's allocator also requires.
    Ok(unsafe { Stream::new(gpu, (calls.handle)(&(calls.current)(gpu.ordinal as i8))) })
}

/// Has made a stream torch's current one on this thread. Dropping it restores the one before.
pub struct Switch {
    calls: &'static Calls,
    before: TorchStream,
    thread: PhantomData<*const ()>,
}

impl Switch {
    /// As for [`current`], torch has initialised its CUDA.
    pub fn to(stream: Stream) -> Result<Self> {
        let (calls, ordinal) = (CALLS.get_or_try(find)?, stream.gpu.ordinal as i8);
        // SAFETY: the ordinal is one of the driver's, and a `Stream` outlives its uses.
        unsafe {
            let before = (calls.current)(ordinal);
            (calls.set_current)((calls.external)(stream.handle(), ordinal));
            Ok(Self { calls, before, thread: PhantomData })
        }
    }
}

impl Drop for Switch {
    fn drop(&mut self) {
        // SAFETY: torch gave us this stream, on this thread.
        unsafe { (self.calls.set_current)(self.before) }
    }
}

/// What a deleter does before it drops its handle: the lease must outlast this stream's work too.
pub fn note_current(handle: &ViewHandle) {
    if let (Some(view), Some(_)) = (handle.live(), CALLS.get())
        && let Some(Ok(stream)) = view.place.gpu().map(current)
    {
        view.lease.use_on(stream);
    }
}

/// What `record_stream` does for a block of ours, which may stand in for memory of torch's.
pub fn note_recorded(handle: &ViewHandle, stream: TorchStream) {
    let ordinal = stream.0[0].to_le_bytes()[1];
    if let (Some(view), Some(calls)) = (handle.live(), CALLS.get())
        && let (Some((_, Claim::Block(_))), Ok(gpu)) =
            (&view.backing, Gpu::by_ordinal(ordinal.into()))
    {
        // SAFETY: as in `current`.
        view.lease.use_on(unsafe { Stream::new(gpu, (calls.handle)(&stream)) });
    }
}
