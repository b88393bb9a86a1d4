// Kernels can be registered, which every CUDA library does as it loads, but never run. The one
// that runs is in module.cc.
//
// The calls ignore their arguments, so they declare none.
#include <cstdio>

#include "runtime.h"

namespace sim {

Status refuse_kernel() {
  std::fputs(
      "cudasim: a kernel was launched, and the simulator runs none. Move data with contiguous "
      "copies, and compute on the CPU.\n",
      stderr);
  return kNotSupported;
}

extern "C" {

void** __cudaRegisterFatBinary() {
  static void* module;
  return &module;
}

void __cudaRegisterFatBinaryEnd() {}
void __cudaUnregisterFatBinary() {}
void __cudaRegisterFunction() {}
void __cudaRegisterVar() {}
void __cudaRegisterManagedVar() {}
Status __cudaPushCallConfiguration() { return kSuccess; }
Status __cudaPopCallConfiguration() { return kSuccess; }
Status __cudaGetKernel() { return kSuccess; }

Status __cudaLaunchKernel() { return noted(refuse_kernel()); }
Status cudaLaunchKernel() { return noted(refuse_kernel()); }
Status cudaLaunchKernelExC() { return noted(refuse_kernel()); }
Status cudaFuncGetAttributes() { return noted(refuse_kernel()); }
Status cudaOccupancyMaxActiveBlocksPerMultiprocessorWithFlags() { return noted(refuse_kernel()); }

}  // extern "C"
}  // namespace sim
