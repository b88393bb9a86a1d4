// The little of NVML that torch asks for. Without it torch would count the machine's real GPUs.
#include <cstdint>
#include <cstdio>

#include "api.h"
#include "device.h"

namespace sim {
namespace {

enum NvmlStatus : int { kOk = 0, kBadArgument = 2, kUnsupported = 3 };

}  // namespace

// A device's handle is its PCI bus, which is its index plus one.
extern "C" {

int nvmlInit() { return kOk; }
int nvmlInit_v2() { return kOk; }
int nvmlShutdown() { return kOk; }

int nvmlSystemGetCudaDriverVersion_v2(int* version) {
  *version = kDriverVersion;
  return kOk;
}

int nvmlDeviceGetCount_v2(unsigned* count) {
  *count = gpu_count();
  return kOk;
}

int nvmlDeviceGetHandleByIndex_v2(unsigned index, std::uintptr_t* handle) {
  *handle = index + 1;
  return index < static_cast<unsigned>(gpu_count()) ? kOk : kBadArgument;
}

int nvmlDeviceGetHandleByPciBusId_v2(const char* id, std::uintptr_t* handle) {
  unsigned bus = 0;
  std::sscanf(id, "%*x:%x", &bus);
  return nvmlDeviceGetHandleByIndex_v2(bus - 1, handle);
}

int nvmlDeviceGetUUID(std::uintptr_t handle, char* uuid, unsigned length) {
  std::snprintf(uuid, length, "%s", gpu_uuid_text(static_cast<int>(handle) - 1).c_str());
  return kOk;
}

int nvmlDeviceGetComputeRunningProcesses(std::uintptr_t, unsigned* count, void*) {
  *count = 0;
  return kOk;
}

int nvmlDeviceGetNvLinkRemoteDeviceType() { return kUnsupported; }
int nvmlDeviceGetNvLinkRemotePciInfo_v2() { return kUnsupported; }

}  // extern "C"
}  // namespace sim
