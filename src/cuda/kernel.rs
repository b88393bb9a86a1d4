//! Our one kernel, `cpp/kernel/moves.cu`. The driver compiles its PTX, so no one needs a toolkit.
#![allow(unsafe_code)]

use std::ptr::null_mut;

use cudarc::driver::sys::{CUfunction, CUresult};

use super::driver::call;
use super::{Failure, Scope, Stream};
use crate::Result;

const PTX: &str = concat!(include_str!("../../cpp/kernel/moves.ptx"), "\0");
/// The kernel's `kThreads`.
const THREADS: u32 = 256;

/// How a driver says that it cannot compile PTX, or not ours.
const CANNOT_COMPILE: [CUresult; 7] = [
    CUresult::CUDA_ERROR_JIT_COMPILATION_DISABLED,
    CUresult::CUDA_ERROR_JIT_COMPILER_NOT_FOUND,
    CUresult::CUDA_ERROR_UNSUPPORTED_PTX_VERSION,
    CUresult::CUDA_ERROR_INVALID_PTX,
    CUresult::CUDA_ERROR_INVALID_IMAGE,
    CUresult::CUDA_ERROR_NO_BINARY_FOR_GPU,
    CUresult::CUDA_ERROR_NOT_SUPPORTED,
];

/// Loaded for good, in one GPU's primary context.
#[derive(Clone, Copy)]
pub struct Kernel(usize);

fn load(scope: &Scope) -> Result<usize, Failure> {
    let (driver, mut module, mut function) = (scope.driver, null_mut(), null_mut());
    // SAFETY: both texts end with a zero, and each call writes one pointer.
    unsafe {
        call!(driver, cuModuleLoadData(&mut module, PTX.as_ptr()))?;
        call!(driver, cuModuleGetFunction(&mut function, module, c"cudashare_moves".as_ptr()))
            .inspect_err(|_| _ = call!(driver, cuModuleUnload(module)))?;
    }
    Ok(function as usize)
}

impl Kernel {
    /// The inner error is that of a driver which cannot compile it. The first call for a GPU, and
    /// the first launch, may wait for all of the process's GPU work.
    pub fn get(scope: &Scope) -> Result<Result<Self, Failure>> {
        let lasting = || match load(scope) {
            Err(failure) if !CANNOT_COMPILE.iter().any(|&code| failure.is(code)) => Err(failure),
            lasting => Ok(lasting),
        };
        Ok(scope.gpu.kernel.get_or_try(lasting)?.map(Self))
    }

    /// Enqueues one block for each tile.
    ///
    /// # Safety
    /// It is of the stream's GPU. The `arguments` are the kernel's, for a table of that many tiles,
    /// and all that they lead to stays allocated until it has run.
    pub unsafe fn launch(
        self,
        scope: &Scope,
        stream: Stream,
        tiles: u32,
        mut arguments: [usize; 3],
    ) -> Result<()> {
        let mut pointers = arguments.each_mut().map(|argument| (&raw mut *argument).cast());
        let (function, pointers) = (self.0 as CUfunction, pointers.as_mut_ptr());
        // SAFETY: the caller's promise. The driver has read the arguments on return.
        stream.enqueue_in_primary(scope, |raw| unsafe {
            call!(
                scope.driver,
                cuLaunchKernel(function, tiles, 1, 1, THREADS, 1, 1, 0, raw, pointers, null_mut())
            )
        })
    }
}
