// Kernels can be registered, which every CUDA library does as it loads, but never run.
//
// The calls ignore their arguments, so they declare none.
#include <cstdio>

#include "runtime.h"

namespace sim {
namespace {

Status refuse() {
  std::fputs(
      "cudasim: a kernel was launched, and the simulator runs none. Move data with contiguous "
      "copies, and compute on the CPU.\n",
      stderr);
  return kNotSupported;
}

}  // namespace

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

Status __cudaLaunchKernel() { return noted(refuse()); }
Status cudaLaunchKernel() { return noted(refuse()); }
Status cudaLaunchKernelExC() { return noted(refuse()); }
Status cudaFuncGetAttributes() { return noted(refuse()); }
Status cudaOccupancyMaxActiveBlocksPerMultiprocessorWithFlags() { return noted(refuse()); }

Status cuModuleLoadData() { return refuse(); }
Status cuLaunchKernel() { return refuse(); }

}  // extern "C"
}  // namespace sim
