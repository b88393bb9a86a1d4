// The runtime's own state, and its calls about devices.
#include <dlfcn.h>

#include <cstring>
#include <string>
#include <utility>

#include "device.h"
#include "runtime.h"

namespace sim {
namespace {

thread_local Status last_error;

Status use_primary_context(int device) {
  Context* context;
  const Status status = primary_context(&context, device);
  return status ? status : cuCtxSetCurrent(context);
}

// The start of cudaDeviceProp, which CUDA 12 and 13 share.
struct CommonProperties {
  char name[256];
  Uuid uuid;
  char luid[12];
  std::size_t total_memory;
  std::size_t shared_memory_per_block;
  int registers_per_block;
  int warp_size;
  std::size_t memory_pitch;
  int max_threads_per_block;
  int max_block[3];
  int max_grid[3];
  int unused[3];
  int major;
  int minor;
};
static_assert(offsetof(CommonProperties, major) == 360);

// The size of cudaDeviceProp, and the offsets of the later fields that torch reads.
struct PropertiesLayout {
  std::size_t size, multiprocessors, pci_bus, threads_per_multiprocessor;
};
constexpr PropertiesLayout kCuda12 = {1032, 388, 584, 624};
constexpr PropertiesLayout kCuda13 = {1008, 384, 568, 604};

Status describe_device(char* out, int device, PropertiesLayout layout) {
  CommonProperties common = {{},
                             {},
                             {},
                             0,
                             48 << 10,
                             64 << 10,
                             32,
                             INT32_MAX,
                             1024,
                             {1024, 1024, 64},
                             {INT32_MAX, 65535, 65535},
                             {},
                             9,
                             0};
  if (const Status status = cuDeviceGetUuid_v2(&common.uuid, device)) return status;
  cuDeviceGetName(common.name, sizeof common.name, device);
  cuDeviceTotalMem_v2(&common.total_memory, device);
  std::memset(out, 0, layout.size);
  std::memcpy(out, &common, sizeof common);
  const auto field = [&](std::size_t offset) { return reinterpret_cast<int*>(out + offset); };
  *field(layout.multiprocessors) = 132;
  *field(layout.pci_bus) = gpu_of(device) + 1;
  *field(layout.threads_per_multiprocessor) = 2048;
  return kSuccess;
}

}  // namespace

Status noted(Status status) {
  if (status != kSuccess && status != kNotReady) last_error = status;
  return status;
}

Status primary_context(Context** context, int device) {
  static std::atomic<Context*> retained[kMaxGpus];
  if (device < 0 || device >= kMaxGpus) return kInvalidDevice;
  *context = retained[device];
  if (*context) return kSuccess;
  if (const Status status = cuDevicePrimaryCtxRetain(context, device)) return status;
  retained[device] = *context;
  return kSuccess;
}

Status bind_context() {
  if (const Status status = cuInit(0)) return status;
  Context* context = nullptr;
  cuCtxGetCurrent(&context);
  return context ? kSuccess : use_primary_context(0);
}

extern "C" {

Status cudaGetLastError() { return std::exchange(last_error, kSuccess); }

Status cudaPeekAtLastError() { return last_error; }

Status cudaDriverGetVersion(int* version) {
  *version = kDriverVersion;
  return kSuccess;
}

Status cudaGetDeviceCount(int* count) {
  *count = 0;
  return after_init(cuDeviceGetCount, count);
}

Status cudaSetDevice(int device) { return after_init(use_primary_context, device); }

Status cudaGetDevice(int* device) {
  return after_init([&] {
    if (cuCtxGetDevice(device) != kSuccess) *device = 0;
    return kSuccess;
  });
}

Status cudaGetDeviceProperties_v2(char* properties, int device) {
  return after_init(describe_device, properties, device, kCuda12);
}

Status cudaGetDeviceProperties(char* properties, int device) {
  return after_init(describe_device, properties, device, kCuda13);
}

Status cudaDeviceGetAttribute(int* value, int attribute, int device) {
  return after_init(cuDeviceGetAttribute, value, attribute, device);
}

Status cudaDeviceGetPCIBusId(char* id, int length, int device) {
  return after_init(cuDeviceGetPCIBusId, id, length, device);
}

Status cudaDeviceCanAccessPeer(int* can, int device, int peer) {
  return after_init(cuDeviceCanAccessPeer, can, device, peer);
}

Status cudaDeviceEnablePeerAccess(int peer, unsigned flags) {
  return in_context([&] {
    Context* context;
    const Status status = primary_context(&context, peer);
    return status ? status : cuCtxEnablePeerAccess(context, flags);
  });
}

Status cudaDeviceGetStreamPriorityRange(int* least, int* greatest) {
  if (least) *least = 0;
  if (greatest) *greatest = -5;
  return kSuccess;
}

Status cudaDeviceSynchronize() { return in_context(cuCtxSynchronize); }

Status cudaGetDriverEntryPointByVersion(const char* name, void** function, unsigned, std::uint64_t,
                                        int* outcome) {
  static void* const self = dlopen("libcuda.so.1", RTLD_LAZY | RTLD_NOLOAD);
  *function = dlsym(self, (std::string(name) + "_v2").c_str());
  if (!*function) *function = dlsym(self, name);
  if (outcome) *outcome = *function ? 0 : 1;
  return kSuccess;
}

}  // extern "C"
}  // namespace sim
