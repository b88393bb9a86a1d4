//! What can be seen without a second process.

use std::fs;
use std::os::unix::fs::MetadataExt;
use std::time::Duration;

use super::capabilities::{GpuFacts, list, words};
use super::report::{Check, Diagnosis};
use crate::cuda::{self, Capability, Gpu, Stream};
use crate::os::Deadline;
use crate::owner::Owner;
use crate::peer::Directory;
use crate::protocol::Progress;
use crate::torch::Libtorch;
use crate::{Kind, Result, ops};

/// Returns the GPU to test on, if there is one.
pub fn examine(report: &mut Diagnosis) -> Option<&'static Gpu> {
    let gpu = gpus(report);
    match Libtorch::loaded() {
        Ok(torch) => {
            let abi = if torch.cxx11_abi { "C++11" } else { "old" };
            let found = format!("{} with the {abi} string ABI", torch.version);
            report.add(Check::ok("torch", found));
            report.add(shim(false));
            report.add(allocator(&torch));
        }
        Err(_) => report.add(Check::ok("torch", "not installed; values open through DLPack")),
    }
    report.add(directory().unwrap_or_else(|error| Check::failed("directory", error)));
    report.add(namespaces());
    if let Some(gpu) = gpu.filter(|_| report.is_fine("directory")) {
        report.add(fence(gpu).unwrap_or_else(|error| Check::failed("fence", error)));
    }
    gpu
}

fn gpus(report: &mut Diagnosis) -> Option<&'static Gpu> {
    let failure = match cuda::driver_version().and_then(|version| Ok((version, Gpu::all()?))) {
        Ok(((major, minor), gpus)) => {
            report.add(Check::ok("driver", format_args!("for CUDA {major}.{minor}")));
            let list: Vec<_> = gpus.iter().map(|gpu| format!("{gpu:?} {}", gpu.name())).collect();
            report.add(Check::ok("GPUs", list.join(", ")));
            return gpus.first();
        }
        Err(error) if cuda::is_absent() => {
            Check::warning("driver", format_args!("only CPU memory can be shared: {error}"))
        }
        Err(error) => {
            Check::failed("driver", error.and("A new pid namespace also needs a /proc of its own."))
        }
    };
    report.add(failure);
    None
}

pub fn capabilities(report: &mut Diagnosis) {
    let Ok(gpus) = Gpu::all() else { return };
    for capability in Capability::ALL {
        let lacking: Vec<_> = gpus.iter().filter(|gpu| !gpu.has(capability)).collect();
        let (name, consequence) = words(capability);
        let lack = format!("no {capability} on {}. {consequence}", list(&lacking));
        report.add(match capability {
            _ if lacking.is_empty() => Check::ok(name, format_args!("every GPU has {capability}")),
            Capability::Rdma => Check::ok(name, lack),
            _ => Check::warning(name, lack),
        });
    }
    report.add(peers(gpus));
    report.gpus = gpus.iter().map(GpuFacts::of).collect();
}

/// Moves a pattern each way between each pair of peers, with a context on both.
fn peers(gpus: &'static [Gpu]) -> Check {
    if cuda::peers_are_off() {
        return Check::ok("peers", "switched off by CUDASHARE_PEERS=0");
    }
    let mut faults = Vec::new();
    for (gpu, other) in gpus.iter().flat_map(|gpu| gpus.iter().map(move |other| (gpu, other))) {
        if !gpu.can_reach(other) {
            continue;
        }
        let pair = list(&[gpu, other]);
        match other.enter().and_then(|_| gpu.check_peer(other)) {
            Ok(true) => {}
            Ok(false) => faults.push(format!(
                "{pair} are offered as peers, but bytes are lost between them. Switch off PCI ACS \
                 or the IOMMU. Until then set CUDASHARE_PEERS=0, and distrust other libraries' \
                 copies."
            )),
            Err(error) => faults.push(format!("{pair} were not tested: {error}")),
        }
    }
    if !faults.is_empty() {
        return Check::warning("peers", faults.join(" "));
    }
    let open_to = |gpu: &Gpu| {
        let peers = Some(gpu.peers()).filter(|peers| !peers.is_empty())?;
        Some(format!("cuda:{} is open to {}", gpu.ordinal, list(&peers)))
    };
    let peers: Vec<_> = gpus.iter().filter_map(open_to).collect();
    match peers.is_empty() {
        true => Check::ok("peers", "no GPU can reach another"),
        false => Check::ok("peers", peers.join("; ") + "; a known pattern went both ways"),
    }
}

pub fn shim(required: bool) -> Check {
    match ops::shim() {
        Ok(shim) => Check::ok("shim", format_args!("{:?}", shim.path)),
        Err(error) if required => Check::failed("shim", error),
        Err(error) => Check::warning("shim", error.and("The Python calls work without one.")),
    }
}

fn allocator(torch: &Libtorch) -> Check {
    let variables = ["PYTORCH_CUDA_ALLOC_CONF", "PYTORCH_ALLOC_CONF"];
    let settings = variables.iter().find_map(|name| std::env::var(name).ok()).unwrap_or_default();
    let has = |setting| settings.replace(' ', "").contains(setting);
    let unshareable = |what| {
        let remedy = "cudashare.share_memory_, empty and pool() avoid that, and with copy=True it \
                      is quiet.";
        let cost = "so each share costs one copy, with a CopyWarning";
        Check::warning("allocator", format_args!("{what} cannot be exported, {cost}. {remedy}"))
    };
    match (has("backend:cudaMallocAsync"), has("expandable_segments:True")) {
        (true, _) => unshareable("memory from cudaMallocAsync"),
        (_, true) if torch.release < (2, 5) => {
            unshareable("an expandable segment of torch before 2.5")
        }
        (_, true) => Check::ok("allocator", "expandable segments, shared on the vmm route"),
        _ => Check::ok("allocator", "torch's default, shared on the ipc route"),
    }
}

fn directory() -> Result<Check> {
    let directory = Directory::get()?;
    Owner::get()?;
    let (uid, mode) =
        fs::metadata(directory.path()).map_or((0, 0), |it| (it.uid(), it.mode() & 0o7777));
    let found = format!("{directory}, mode {mode:o}, of uid {uid}");
    let risk = "any user who can reach it can use the shared memory. Prefer mode 700 or 2770.";
    Ok(match mode & 0o001 {
        0 => Check::ok("directory", found),
        _ => Check::warning("directory", format_args!("{found}: {risk}")),
    })
}

fn namespaces() -> Check {
    let id = |kind: &str| {
        fs::read_link(format!("/proc/self/ns/{kind}"))
            .map_or(kind.into(), |id| id.display().to_string())
    };
    let ids: [String; 4] = ["pid", "mnt", "ipc", "net"].map(id);
    Check::ok("namespaces", format_args!("pid {} in {}", std::process::id(), ids.join(" ")))
}

/// Has a stream write a fence word, and wait on it, by whichever means the driver has.
fn fence(gpu: &'static Gpu) -> Result<Check> {
    let (fences, stream) = (&Owner::get()?.fences, Stream::legacy(gpu));
    let scope = stream.enter()?;
    let (fence, deadline) =
        (fences.signal(&scope, stream)?, Deadline::after(Duration::from_secs(10)));
    let has_passed =
        match fences.page.precede(stream, (fence, fences.page.locate(gpu, fence)?), deadline) {
            Err(error) if error.kind == Kind::Timeout => false,
            other => other.and_then(|()| stream.finish(&scope, deadline))?,
        };
    if has_passed && fences.page.progress(fence) == Progress::Finished {
        let how = match gpu.reaches_fences() {
            true => "writes and awaits a host word",
            false => "has a host function write a word, which the CPU awaits",
        };
        return Ok(Check::ok("fence", format_args!("cuda:{} {how}", gpu.ordinal)));
    }
    fences.page.fail_all();
    bail!(Cuda, "a stream's write to host memory did not arrive in 10 s. Update the NVIDIA driver.")
}
