//! Maps chunks of torch's expandable segments, whose descriptors must be taken from the producer.

use std::collections::BTreeMap;
use std::path::{Path, PathBuf};
use std::sync::{Arc, Weak};

use cudarc::driver::sys::CUresult::*;
use rustix::io::Errno;
use rustix::process::{Pid, PidfdFlags, PidfdGetfdFlags, pidfd_getfd, pidfd_open};

use super::Chunks;
use crate::cuda::{Capability, Chunk, Gpu, VmmMapping, VmmScope};
use crate::os::{Fd, Global};
use crate::{Doing, Error, Result};

/// By counter file, pid and descriptors. A descriptor's number is reused once its chunk
/// is freed, so a mapping is known only while a tensor keeps the producer from freeing it.
type Mappings = BTreeMap<(PathBuf, i32, Vec<i32>), Weak<VmmMapping>>;

const REMEDY: &str =
    "Run the producer with expandable_segments:False, or use cudashare.share() there.";

/// Maps them on their own GPU, which the driver tells. `gpu` is the likely one.
pub fn map(chunks: &Chunks, counters: &Path, gpu: &'static Gpu) -> Result<Arc<VmmMapping>> {
    static MAPPINGS: Global<Mappings> = Global::new();
    let Some(descriptors) = chunks.descriptors() else {
        bail!(
            Unsupported,
            "this tensor is in an expandable segment with fabric handles, which cudashare cannot \
             open. {REMEDY}"
        );
    };
    let key = (counters.into(), chunks.pid, descriptors);
    if let Some(mapping) = MAPPINGS.lock().get(&key).and_then(Weak::upgrade) {
        return Ok(mapping);
    }
    let mapping = Arc::new(map_anew(chunks, &key.2, gpu)?);
    let mut mappings = MAPPINGS.lock();
    mappings.retain(|_, mapping| mapping.strong_count() > 0);
    mappings.insert(key, Arc::downgrade(&mapping));
    Ok(mapping)
}

fn map_anew(chunks: &Chunks, descriptors: &[i32], gpu: &'static Gpu) -> Result<VmmMapping> {
    let lacking = || gpu.lacking(Capability::Vmm, "open an expandable segment").and(REMEDY);
    if !gpu.has(Capability::Vmm) {
        return Err(lacking());
    }
    let (scope, pid) =
        (VmmScope::new(gpu)?, Pid::from_raw(chunks.pid).expect("the parser has checked it"));
    let refused = |cause| explain(cause, chunks.pid);
    let process = Fd::open(|| pidfd_open(pid, PidfdFlags::empty())).map_err(refused)?;
    let import = |&number: &i32| {
        let file = Fd::open(|| pidfd_getfd(&process, number, PidfdGetfdFlags::empty()));
        let chunk =
            Chunk::import(&scope, &file.map_err(refused)?).map_err(|failure| match failure {
                _ if failure.lacks_descriptors() => failure.into(),
                _ if failure.is(CUDA_ERROR_NOT_SUPPORTED) => lacking(),
                _ if failure.is(CUDA_ERROR_INVALID_DEVICE) => invisible(),
                _ => refused(Errno::BADF),
            });
        Ok((chunk?, chunks.size as usize))
    };
    let imported = descriptors.iter().map(import).collect::<Result<Vec<_>>>()?;
    let home = imported[0].0.home()?.ok_or_else(invisible)?;
    Ok(VmmMapping::new(&VmmScope::new(home)?, &imported, true)?)
}

fn invisible() -> Error {
    error!(
        Cuda,
        "this tensor is on a GPU that this process cannot see. Add that GPU to \
         CUDA_VISIBLE_DEVICES, or to the container's --gpus."
    )
}

fn explain(cause: Errno, pid: i32) -> Error {
    match cause {
        Errno::SRCH | Errno::BADF | Errno::INVAL | Errno::NOENT => error!(
            NotFound,
            "this tensor is in an expandable segment of process {pid}, which has exited, has freed \
             it, or is in another container. Keep it running, and start containers with \
             --pid=host. Or else: {REMEDY}"
        ),
        Errno::PERM | Errno::ACCESS | Errno::NOSYS => error!(
            NotShareable,
            "this tensor is in an expandable segment, whose descriptors must be taken from process \
             {pid} with pidfd_getfd, and that is denied here ({cause}). It needs Linux 5.6 and \
             permission to ptrace, such as Docker's --cap-add=SYS_PTRACE. Or else: {REMEDY}"
        ),
        _ => Err::<(), _>(cause).doing("take a descriptor of the producer").unwrap_err(),
    }
}
