//! What each GPU's driver can do, and what follows where it cannot.

use serde::Serialize;

use crate::cuda::{Capability, Gpu, spell_uuid};

/// One GPU, for programs.
#[derive(Serialize)]
pub struct GpuFacts {
    ordinal: i32,
    uuid: String,
    vmm: bool,
    legacy_ipc: bool,
    host_registration: bool,
    stream_operations: bool,
    gpudirect_rdma: bool,
    /// The ordinals of those that our memory on it is open to.
    peers: Vec<i32>,
}

impl GpuFacts {
    pub fn of(gpu: &Gpu) -> Self {
        let [vmm, legacy_ipc, host_registration, stream_operations, gpudirect_rdma] =
            Capability::ALL.map(|capability| gpu.has(capability));
        Self {
            ordinal: gpu.ordinal,
            uuid: spell_uuid(&gpu.uuid),
            vmm,
            legacy_ipc,
            host_registration,
            stream_operations,
            gpudirect_rdma,
            peers: gpu.peers().iter().map(|peer| peer.ordinal).collect(),
        }
    }
}

/// The name of its check, and what its lack means.
pub fn words(capability: Capability) -> (&'static str, &'static str) {
    match capability {
        Capability::Vmm => (
            "vmm-api",
            "cudashare's own memory takes the ipc route. Between equal pids, or with no legacy IPC \
             either, it is copied through the host.",
        ),
        Capability::LegacyIpc => (
            "ipc-api",
            "Ordinary CUDA memory costs one copy, with a CopyWarning. With VMM, \
             cudashare.share_memory_, empty and pool() avoid that.",
        ),
        Capability::Registration => (
            "pinning",
            "Copies to and from the CPU are slower, and calls wait for the GPU in place of their \
             streams.",
        ),
        Capability::StreamOps => {
            ("stream-ops", "A reader's calls wait for the owner's work in place of their streams.")
        }
        Capability::Rdma => ("rdma", "Only a network card's direct access needs it."),
    }
}

pub fn list(gpus: &[&Gpu]) -> String {
    gpus.iter().map(|gpu| format!("cuda:{}", gpu.ordinal)).collect::<Vec<_>>().join(", ")
}
