//! Opens legacy IPC handles: a peer's, whose GPU is known, and another program's, whose is not.

use std::collections::{BTreeMap, VecDeque};
use std::time::Duration;

use cudarc::driver::sys::CUresult::*;

use super::trim::trim_legacy;
use crate::cuda::{Capability, Failure, Gpu, IpcHandle, IpcMapping, Scope};
use crate::os::{Deadline, Global};
use crate::{Error, Kind, Result};

/// How long a mapping that is in the way gets to fall idle.
const TIME_TO_UNMAP: Duration = Duration::from_millis(250);

/// Blames the peer for the errors that a wrong descriptor, handle or size gives.
pub fn explain(failure: Failure) -> Error {
    let wrong = [CUDA_ERROR_INVALID_VALUE, CUDA_ERROR_NOT_SUPPORTED, CUDA_ERROR_UNKNOWN];
    if !wrong.into_iter().any(|code| failure.is(code)) {
        return failure.into();
    }
    error!(
        Protocol,
        "the driver does not take what the owner sent for GPU memory of that size: {failure}. The \
         owner is faulty, or this driver cannot share memory."
    )
}

fn unsupported(gpu: &Gpu) -> Error {
    gpu.lacking(Capability::LegacyIpc, "open another process's ordinary CUDA memory")
}

/// `pid` is that of the handle's owner. A driver may take a new allocation for a freed one that is
/// still mapped here, so that refusal is tried again without our idle mappings.
fn open_with<T>(scope: &Scope, pid: u32, open: impl Fn() -> Result<T, Failure>) -> Result<T> {
    let deadline = Deadline::after(TIME_TO_UNMAP);
    let attempt = || match open() {
        Ok(opened) => Ok(Some(opened)),
        Err(failure) if failure.is(CUDA_ERROR_ALREADY_MAPPED) => Ok(None),
        Err(failure) if failure.is(CUDA_ERROR_NOT_SUPPORTED) => Err(unsupported(scope.gpu)),
        Err(failure) if failure.is(CUDA_ERROR_INVALID_CONTEXT) && pid == std::process::id() => {
            bail!(
                NotShareable,
                "this tensor is in PyTorch's default allocator, and CUDA cannot open such memory \
                 from a process with the same pid as its owner (both are pid {pid}, in separate \
                 containers). In the producer, use cudashare.share_memory_(x), share(x, copy=True), \
                 cudashare.empty(...) or a Writer; or start both containers with --pid=host."
            )
        }
        Err(failure) if failure.is(CUDA_ERROR_INVALID_HANDLE) => bail!(
            NotFound,
            "the process that allocated this tensor has exited, and memory of PyTorch's default \
             allocator cannot be opened after that. Keep it running until wait_opened() returns."
        ),
        Err(failure) => Err(explain(failure)),
    };
    if let Some(opened) = attempt()? {
        return Ok(opened);
    }
    let without_idle = || {
        trim_legacy();
        attempt()
    };
    deadline.until(without_idle)?.ok_or_else(|| {
        error!(
            Unsupported,
            "the driver says that this memory is mapped here already (CUDA_ERROR_ALREADY_MAPPED). \
             Drop what this process has opened of its owner's earlier memory, in other libraries too."
        )
    })
}

/// Maps it for that GPU, which is its own or a peer of that.
pub fn open(gpu: &'static Gpu, handle: &IpcHandle, pid: u32) -> Result<IpcMapping> {
    if !gpu.has(Capability::LegacyIpc) {
        return Err(unsupported(gpu));
    }
    let scope = gpu.enter()?;
    let opened = open_with(&scope, pid, || IpcMapping::open(&scope, handle));
    opened.map_err(|error| match error.kind {
        // The usual remedy is our own memory, which is no different here.
        Kind::NotShareable if !gpu.has(Capability::Vmm) => {
            let what = "share memory between equal pids. Start both containers with --pid=host";
            Error { kind: error.kind, ..gpu.lacking(Capability::Vmm, what) }
        }
        _ => error,
    })
}

/// Maps it for that GPU, or else gives the memory's own, unless that `will_do`. If it leaves no
/// mapping, a context that it had to start ends again.
fn try_on(
    gpu: &'static Gpu,
    handle: &IpcHandle,
    will_do: impl Fn(&'static Gpu) -> bool,
) -> Result<Result<IpcMapping, &'static Gpu>> {
    gpu.try_out(|scope| {
        let open = || IpcMapping::open_if(scope, handle, &will_do);
        match open_with(scope, std::process::id(), open)? {
            Ok(mapping) => gpu.enter().map(|_for_good| Ok(mapping)),
            elsewhere => Ok(elsewhere),
        }
    })
}

/// Maps it for that GPU, if it is the memory's own or can be its peer.
pub fn open_for(gpu: &'static Gpu, handle: &IpcHandle) -> Option<IpcMapping> {
    // A pair that cannot be checked is the caller's choice. One that fails can no longer reach.
    let is_peer = |home| gpu.trusts(home) || gpu.can_reach(home);
    gpu.has(Capability::LegacyIpc).then(|| try_on(gpu, handle, is_peer).ok()?.ok())?
}

/// Maps it on its own GPU, of which `guess` is only the first to be tried: a handle does not say.
/// A context that was started for a wrong guess ends again.
pub fn open_anywhere(
    guess: &'static Gpu,
    handle: &IpcHandle,
) -> Result<(&'static Gpu, IpcMapping)> {
    /// Where each guess led the last time, since a wrong one may take a context's start.
    static FOUND: Global<BTreeMap<i32, &'static Gpu>> = Global::new();
    let found = FOUND.lock().get(&guess.ordinal).copied();
    // Where it has a context, a wrong guess starts none, and a right one closes no mapping.
    let first = found.filter(|_| !guess.has_context()).unwrap_or(guess);
    let mut left: VecDeque<_> = Gpu::all()?.iter().collect();
    left.make_contiguous().sort_by_key(|&gpu| (gpu != first, gpu != guess, !gpu.has_context()));
    let mut causes = Vec::new();
    while let Some(gpu) = left.pop_front() {
        if !gpu.has(Capability::LegacyIpc) {
            return Err(unsupported(gpu));
        }
        match try_on(gpu, handle, |_| false) {
            Ok(Ok(mapping)) => {
                FOUND.lock().insert(guess.ordinal, gpu);
                return Ok((gpu, mapping));
            }
            Ok(Err(home)) => left.retain(|&other| other == home),
            Err(error) if error.kind == Kind::Cuda => causes.push(format!("{gpu:?}: {error}")),
            Err(error) => return Err(error),
        }
    }
    bail!(
        Cuda,
        "none of this process's GPUs can open this handle. Add its GPU to CUDA_VISIBLE_DEVICES, or \
         to the container's --gpus. {}",
        causes.join(" ")
    )
}
