//! The driver's virtual memory calls: GPU memory that travels as a file descriptor.
#![allow(unsafe_code)]

use std::ffi::c_void;
use std::ops::Range;
use std::os::fd::{AsFd, AsRawFd, FromRawFd, OwnedFd, RawFd};

use cudarc::driver::sys::{
    CUmemAccess_flags, CUmemAccessDesc, CUmemAllocationGranularity_flags,
    CUmemAllocationHandleType, CUmemAllocationProp, CUmemAllocationType, CUmemLocation,
    CUmemLocationType,
};
use rustix::io::{FdFlags, fcntl_setfd};

use super::driver::call;
use super::{Failure, Gpu, Scope};
use crate::os::Fd;

const AS_FD: CUmemAllocationHandleType =
    CUmemAllocationHandleType::CU_MEM_HANDLE_TYPE_POSIX_FILE_DESCRIPTOR;

fn location(gpu: &Gpu) -> CUmemLocation {
    CUmemLocation { type_: CUmemLocationType::CU_MEM_LOCATION_TYPE_DEVICE, id: gpu.device }
}

fn properties(gpu: &Gpu) -> CUmemAllocationProp {
    CUmemAllocationProp {
        type_: CUmemAllocationType::CU_MEM_ALLOCATION_TYPE_PINNED,
        requestedHandleTypes: AS_FD,
        location: location(gpu),
        // SAFETY: the other fields are integers and a pointer, for which zero means "none".
        ..unsafe { std::mem::zeroed() }
    }
}

/// Sizes must be multiples of this.
pub fn granularity(scope: &Scope) -> Result<usize, Failure> {
    let minimum = CUmemAllocationGranularity_flags::CU_MEM_ALLOC_GRANULARITY_MINIMUM;
    let (mut size, properties) = (0, properties(scope.gpu));
    // SAFETY: it reads the properties and writes one integer.
    unsafe { call!(scope.driver, cuMemGetAllocationGranularity(&mut size, &properties, minimum)) }?;
    Ok(size)
}

/// How a chunk was made to be passed on.
pub enum HandleTypes {
    None,
    Descriptor,
    Fabric,
}

/// A reference to physical memory. A mapping or an exported descriptor keeps a reference of its own.
pub struct Chunk<'a> {
    scope: &'a Scope,
    handle: u64,
}

impl<'a> Chunk<'a> {
    pub fn create(scope: &'a Scope, size: usize) -> Result<Self, Failure> {
        let mut handle = 0;
        // SAFETY: it reads the properties and writes one integer.
        unsafe { call!(scope.driver, cuMemCreate(&mut handle, size, &properties(scope.gpu), 0)) }?;
        Ok(Self { scope, handle })
    }

    /// The chunk that someone else in this process has mapped at an address.
    pub fn at(scope: &'a Scope, address: usize) -> Result<Self, Failure> {
        let (mut handle, address) = (0, address as *mut c_void);
        // SAFETY: it writes one integer, and checks the address itself.
        unsafe { call!(scope.driver, cuMemRetainAllocationHandle(&mut handle, address)) }?;
        Ok(Self { scope, handle })
    }

    pub fn import(scope: &'a Scope, file: &Fd) -> Result<Self, Failure> {
        let (mut handle, fd) = (0, file.as_fd().as_raw_fd() as usize as *mut c_void);
        // SAFETY: it writes one integer, and checks the descriptor itself.
        unsafe { call!(scope.driver, cuMemImportFromShareableHandle(&mut handle, fd, AS_FD)) }?;
        Ok(Self { scope, handle })
    }

    pub fn handle_types(&self) -> Result<HandleTypes, Failure> {
        const FABRIC: u64 = 8;
        // A `CUmemAllocationProp`, whose second field is a set of bits that no enum can hold.
        let (mut properties, driver) = ([0; 4], self.scope.driver);
        // SAFETY: it writes those 32 bytes.
        unsafe {
            call!(driver, cuMemGetAllocationPropertiesFromHandle(&mut properties, self.handle))
        }?;
        Ok(match properties[0] >> 32 {
            types if types & u64::from(AS_FD.0) != 0 => HandleTypes::Descriptor,
            types if types & FABRIC != 0 => HandleTypes::Fabric,
            _ => HandleTypes::None,
        })
    }

    pub fn export(&self) -> Result<Fd, Failure> {
        let mut fd: RawFd = -1;
        let out = (&raw mut fd).cast();
        // SAFETY: it writes a new descriptor, which we then own.
        let file = unsafe {
            call!(self.scope.driver, cuMemExportToShareableHandle(out, self.handle, AS_FD, 0))?;
            OwnedFd::from_raw_fd(fd)
        };
        // It cannot fail on an open descriptor.
        let _ = fcntl_setfd(&file, FdFlags::CLOEXEC);
        Fd::open(|| Ok(file))
    }
}

impl Drop for Chunk<'_> {
    fn drop(&mut self) {
        // SAFETY: we own this reference.
        let _ = unsafe { call!(self.scope.driver, cuMemRelease(self.handle)) };
    }
}

/// Chunks mapped side by side. Unmapping does not wait for the GPU, so finish with it first.
pub struct VmmMapping {
    gpu: &'static Gpu,
    pub range: Range<usize>,
    mapped: Vec<Range<usize>>,
}

impl VmmMapping {
    /// Maps chunks with their sizes, whose sum must not overflow. The driver checks each size.
    pub fn new(scope: &Scope, chunks: &[(Chunk, usize)], writable: bool) -> Result<Self, Failure> {
        let (mut base, size) = (0, chunks.iter().map(|(_, size)| size).sum());
        // SAFETY: it writes one integer.
        unsafe { call!(scope.driver, cuMemAddressReserve(&mut base, size, 0, 0, 0)) }?;
        let mut next = base as usize;
        let mut mapping = Self { gpu: scope.gpu, range: next..next + size, mapped: Vec::new() };
        for (chunk, size) in chunks {
            // SAFETY: the range is an unused part of our reservation.
            unsafe { call!(scope.driver, cuMemMap(next as u64, *size, 0, chunk.handle, 0)) }?;
            mapping.mapped.push(next..next + size);
            next += size;
        }
        let flags = match writable {
            true => CUmemAccess_flags::CU_MEM_ACCESS_FLAGS_PROT_READWRITE,
            false => CUmemAccess_flags::CU_MEM_ACCESS_FLAGS_PROT_READ,
        };
        let access = CUmemAccessDesc { location: location(scope.gpu), flags };
        // SAFETY: the whole range is mapped, and it reads one description.
        unsafe { call!(scope.driver, cuMemSetAccess(base, size, &access, 1)) }?;
        Ok(mapping)
    }
}

impl Drop for VmmMapping {
    fn drop(&mut self) {
        let Ok(scope) = self.gpu.enter() else { return };
        // SAFETY: this undoes `new`, as far as it got.
        unsafe {
            for chunk in &self.mapped {
                let _ = call!(scope.driver, cuMemUnmap(chunk.start as u64, chunk.len()));
            }
            let _ =
                call!(scope.driver, cuMemAddressFree(self.range.start as u64, self.range.len()));
        }
    }
}
