//! The causes of a copy in words, and the warning that each gets once.

use std::sync::OnceLock;
use std::sync::atomic::{AtomicU32, Ordering};

use crate::Result;
use crate::cuda::{Capability, Gpu};
use crate::os::{PerProcess, debug};
use crate::wire::Cause;

/// How the language warns. Its error ends the call, with nothing spent. It may take the GIL.
pub static COPY_WARNING: OnceLock<fn(&str) -> Result<()>> = OnceLock::new();

/// A short phrase that programs may compare, the cause in full, and the way to avoid it.
fn words(cause: Cause) -> (&'static str, &'static str, &'static str) {
    const MOVE: &str = "call cudashare.share_memory_(x) once in the owner before it shares, or \
                        allocate with cudashare.empty(...)";
    const OWN: &str = "have the owner allocate it with cudashare.empty(...)";
    match cause {
        Cause::Asked => ("asked", "copy=True or device asks for it", "leave those out"),
        Cause::CpuMemory => ("CPU memory", "no other process can map ordinary CPU memory", MOVE),
        Cause::StreamOrdered => {
            ("cudaMallocAsync", "CUDA cannot pass on memory from cudaMallocAsync", MOVE)
        }
        Cause::Managed => ("managed memory", "CUDA cannot pass on managed memory", OWN),
        Cause::Fabric => (
            "fabric memory",
            "its memory was made for fabric handles, as torch's expandable segments are where \
             there is an IMEX channel",
            MOVE,
        ),
        Cause::NotForExport => (
            "not exportable",
            "its memory was imported or was not made for export, like an expandable segment of \
             torch before 2.5",
            MOVE,
        ),
        Cause::Imported => (
            "imported memory",
            "CUDA cannot pass on memory that was opened from another program's handle",
            "share it from the process that allocated it",
        ),
        Cause::OwnerExited => (
            "owner exited",
            "its memory cannot be passed on without the process that allocated it, which has \
             exited or does not use cudashare",
            "keep that process running, or have it allocate with cudashare.empty(...)",
        ),
        Cause::ReadOnly => (
            "readonly",
            "readonly=True cannot be enforced for memory of PyTorch's default allocator",
            MOVE,
        ),
        Cause::Driver => (
            "driver",
            "the driver lacks the way to share this kind of memory, as `cudashare doctor` shows",
            "call cudashare.share_memory_(x) once in the owner before it shares, if the owner's \
             driver has VMM",
        ),
        Cause::EqualPids => (
            "equal pids",
            "CUDA cannot open memory of PyTorch's default allocator between two containers whose \
             processes have the same pid",
            "call cudashare.share_memory_(x) once in the owner before it shares, or start both \
             containers with --pid=host",
        ),
        Cause::InvisibleGpu => (
            "invisible GPU",
            "this process cannot see the GPU that it is on",
            "add that GPU to CUDA_VISIBLE_DEVICES, or to the container's --gpus",
        ),
        Cause::Followed => (
            "followed",
            "it is followed, so its addresses show another version after each update",
            "share what cudashare.open(name) gives",
        ),
        Cause::Other => {
            ("other", "its owner could not share it in place", "see the owner's warning")
        }
    }
}

pub fn reason(cause: Cause) -> &'static str {
    words(cause).0
}

/// A clause that follows "since".
pub fn why(cause: Cause) -> &'static str {
    words(cause).1
}

pub fn remedy(cause: Cause) -> &'static str {
    // Our own memory is then an ordinary allocation, so moving into it changes nothing.
    let lacks_vmm = || Gpu::all().is_ok_and(|all| all.iter().all(|gpu| !gpu.has(Capability::Vmm)));
    match cause {
        Cause::Driver if lacks_vmm() => "use a driver that has VMM",
        Cause::EqualPids if lacks_vmm() => "start both containers with --pid=host",
        _ => words(cause).2,
    }
}

/// Whether a caller who said nothing of copies could be surprised by this one.
pub fn is_unexpected(cause: Cause) -> bool {
    !matches!(cause, Cause::Asked | Cause::CpuMemory)
}

/// Warns of the unexpected causes that this process has not warned of.
pub fn announce(causes: impl Iterator<Item = Cause>) -> Result<()> {
    // Relaxed: two threads may both warn.
    static WARNED: PerProcess<AtomicU32> = PerProcess::new();
    let warned = WARNED.get_or(AtomicU32::default);
    for cause in causes.filter(|&cause| is_unexpected(cause)) {
        let bit = 1 << (cause as u8).min(31);
        if warned.load(Ordering::Relaxed) & bit == 0 {
            let (why, remedy) = (why(cause), remedy(cause));
            let message = format!(
                "a tensor arrives as a copy, so later writes pass in neither direction: {why}. To \
                 share it in place, {remedy}. Where a copy will do, pass copy=True."
            );
            debug!("{message}");
            // One that was turned into an error comes again.
            COPY_WARNING.get().map_or(Ok(()), |warn| warn(&message))?;
            warned.fetch_or(bit, Ordering::Relaxed);
        }
    }
    Ok(())
}
