//! What a driver may lack, as those of Jetson, WSL and virtual GPUs do.

use cudarc::driver::sys::CUdevice_attribute::{self, *};

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Capability {
    /// `cuMemCreate` and its kin, with descriptors for handles.
    Vmm,
    LegacyIpc,
    Registration,
    /// A stream can write and await a 64-bit word.
    StreamOps,
    /// VMM memory can be marked for GPUDirect RDMA.
    Rdma,
}

impl Capability {
    pub const ALL: [Self; 5] =
        [Self::Vmm, Self::LegacyIpc, Self::Registration, Self::StreamOps, Self::Rdma];

    pub(super) fn bit(self) -> u8 {
        1 << self as u8
    }

    /// A GPU that has it says yes to all of these.
    pub(super) fn attributes(self) -> &'static [CUdevice_attribute] {
        match self {
            Self::Vmm => &[
                CU_DEVICE_ATTRIBUTE_VIRTUAL_ADDRESS_MANAGEMENT_SUPPORTED,
                CU_DEVICE_ATTRIBUTE_HANDLE_TYPE_POSIX_FILE_DESCRIPTOR_SUPPORTED,
            ],
            // `cuda.h` names this one for memory handles too.
            Self::LegacyIpc => &[CU_DEVICE_ATTRIBUTE_IPC_EVENT_SUPPORTED],
            Self::Registration => &[CU_DEVICE_ATTRIBUTE_HOST_REGISTER_SUPPORTED],
            Self::StreamOps => &[CU_DEVICE_ATTRIBUTE_CAN_USE_64_BIT_STREAM_MEM_OPS],
            Self::Rdma => &[CU_DEVICE_ATTRIBUTE_GPU_DIRECT_RDMA_WITH_CUDA_VMM_SUPPORTED],
        }
    }
}

impl std::fmt::Display for Capability {
    fn fmt(&self, out: &mut std::fmt::Formatter) -> std::fmt::Result {
        out.write_str(match self {
            Self::Vmm => "VMM with file descriptors",
            Self::LegacyIpc => "legacy IPC",
            Self::Registration => "host registration",
            Self::StreamOps => "64-bit stream operations",
            Self::Rdma => "GPUDirect RDMA",
        })
    }
}
