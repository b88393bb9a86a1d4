// Initialisation, and what a device says about itself.
#include "device.h"

#include <fcntl.h>
#include <pthread.h>
#include <unistd.h>

#include <algorithm>
#include <cstdio>
#include <vector>

#include "api.h"
#include "block.h"
#include "capability.h"

namespace sim {
namespace {

// Whether the GPUs are MIG instances of one card, which has a UUID of its own.
bool is_mig() { return setting("CUDASIM_MIG", 0); }

Uuid gpu_uuid(int gpu) {
  Uuid uuid;
  for (int i = 0; i < 16; ++i) uuid.bytes[i] = static_cast<unsigned char>(0xa0 + 0x11 * gpu + i);
  return uuid;
}

// The GPU that an ordinal or a unique prefix of a UUID stands for, or -1.
int gpu_named(const std::string& word) {
  int found = -1;
  for (int gpu = 0; gpu < gpu_count(); ++gpu) {
    if (word == std::to_string(gpu)) return gpu;
    if (word.size() > 4 && gpu_uuid_text(gpu).rfind(word, 0) == 0) {
      if (found >= 0) return -1;
      found = gpu;
    }
  }
  return found;
}

// The list ends at the first word that names no GPU, and naming one twice hides them all.
struct Visible {
  Visible() {
    const char* list = std::getenv("CUDA_VISIBLE_DEVICES");
    if (!list) {
      for (int gpu = 0; gpu < gpu_count(); ++gpu) gpus.push_back(gpu);
      return;
    }
    for (std::string rest = std::string(list) + ","; !rest.empty();
         rest.erase(0, rest.find(',') + 1)) {
      const int gpu = gpu_named(rest.substr(0, rest.find(',')));
      if (gpu < 0) return;
      if (std::count(gpus.begin(), gpus.end(), gpu)) {
        gpus.clear();
        return;
      }
      gpus.push_back(gpu);
    }
  }
  std::vector<int> gpus;
};

bool proc_matches_pid_namespace() {
  char pid[32] = {};
  return readlink("/proc/self", pid, sizeof pid - 1) > 0 && std::atoi(pid) == getpid();
}

// Whether so many more descriptors can be opened.
bool can_open(int count) {
  const int fd = open("/dev/null", O_RDONLY | O_CLOEXEC);
  if (fd < 0) return errno != EMFILE;
  const bool enough = count == 1 || can_open(count - 1);
  close(fd);
  return enough;
}

std::atomic<bool> forked;

Status initialize() {
  if (!proc_matches_pid_namespace()) return kOperatingSystem;
  if (the<Visible>().gpus.empty()) return kNoDevice;
  sweep_blocks();
  pthread_atfork(nullptr, nullptr, [] {
    forked = true;
    initialized = false;
  });
  initialized = true;
  return kSuccess;
}

// An H100's answers, except that there is no fabric. All others are 0.
int attribute_of(int gpu, int attribute) {
  switch (attribute) {
    case 1:  // MAX_THREADS_PER_BLOCK
      return 1024;
    case 10:  // WARP_SIZE
      return 32;
    case 16:  // MULTIPROCESSOR_COUNT
      return 132;
    case 33:  // PCI_BUS_ID
      return gpu + 1;
    case 75:  // COMPUTE_CAPABILITY_MAJOR
      return 9;
    case 19:   // CAN_MAP_HOST_MEMORY
    case 41:   // UNIFIED_ADDRESSING
    case 83:   // MANAGED_MEMORY
    case 91:   // CAN_USE_HOST_POINTER_FOR_REGISTERED_MEM
    case 115:  // MEMORY_POOLS_SUPPORTED
      return 1;
    case 99:   // HOST_REGISTER_SUPPORTED
    case 113:  // READ_ONLY_HOST_REGISTER_SUPPORTED
      return claims("registration");
    case 102:  // VIRTUAL_MEMORY_MANAGEMENT_SUPPORTED
      return claims("vmm");
    case 103:  // HANDLE_TYPE_POSIX_FILE_DESCRIPTOR_SUPPORTED
      return claims("vmm") && claims("descriptors");
    case 110:  // GPU_DIRECT_RDMA_WITH_CUDA_VMM_SUPPORTED
    case 116:  // GPU_DIRECT_RDMA_SUPPORTED
      return claims("rdma");
    case 122:  // CAN_USE_64_BIT_STREAM_MEM_OPS
      return claims("stream_ops");
    case 125:  // IPC_EVENT_SUPPORTED
      return claims("ipc");
    default:
      return 0;
  }
}

}  // namespace

int gpu_count() {
  return static_cast<int>(std::clamp<long>(setting("CUDASIM_GPUS", 2), 0, kMaxGpus));
}

std::string gpu_uuid_text(int gpu) {
  const Uuid uuid = gpu_uuid(gpu);
  std::string text = is_mig() ? "MIG" : "GPU";
  for (int i = 0; i < 16; ++i) {
    if (i == 0 || i == 4 || i == 6 || i == 8 || i == 10) text += '-';
    for (int digit : {uuid.bytes[i] / 16, uuid.bytes[i] % 16}) text += "0123456789abcdef"[digit];
  }
  return text;
}

int gpu_of(int device) {
  const auto& gpus = the<Visible>().gpus;
  require(device >= 0 && device < static_cast<int>(gpus.size()), kInvalidDevice);
  return gpus[device];
}

int device_of(int gpu) {
  const auto& gpus = the<Visible>().gpus;
  const auto found = std::find(gpus.begin(), gpus.end(), gpu);
  require(found != gpus.end(), kInvalidDevice);
  return static_cast<int>(found - gpus.begin());
}

bool are_peers(int device, int other) {
  return gpu_of(device) != gpu_of(other) && has("peers") && !is_mig();
}

extern "C" {

Status cuInit(unsigned flags) {
  if (forked) return kNotInitialized;
  if (flags != 0) return kInvalidValue;
  // The driver keeps 13 descriptors, and with too few it may say that there is no GPU.
  if (!initialized && !can_open(13)) return can_open(6) ? kNoDevice : kOperatingSystem;
  static const Status outcome = initialize();
  return outcome;
}

Status cuDriverGetVersion(int* version) {
  *version = kDriverVersion;
  return kSuccess;
}

Status cuDeviceGetCount(int* count) {
  return call([&] { *count = static_cast<int>(the<Visible>().gpus.size()); });
}

Status cuDeviceGet(int* device, int ordinal) {
  return call([&] { *device = device_of(gpu_of(ordinal)); });
}

Status cuDeviceGetName(char* name, int length, int device) {
  return call([&] { std::snprintf(name, length, "Simulated GPU %d", gpu_of(device)); });
}

Status cuDeviceGetUuid_v2(Uuid* uuid, int device) {
  return call([&] { *uuid = gpu_uuid(gpu_of(device)); });
}

// The first version names the card, and not the MIG instance.
Status cuDeviceGetUuid(Uuid* uuid, int device) {
  return call([&] {
    const int gpu = gpu_of(device);
    *uuid = gpu_uuid(is_mig() ? kMaxGpus : gpu);
  });
}

Status cuDeviceCanAccessPeer(int* can, int device, int peer) {
  return call([&] { *can = are_peers(device, peer); });
}

Status cuDeviceGetAttribute(int* value, int attribute, int device) {
  return call([&] { *value = attribute_of(gpu_of(device), attribute); });
}

Status cuDeviceGetPCIBusId(char* id, int length, int device) {
  return call([&] { std::snprintf(id, length, "0000:%02x:00.0", gpu_of(device) + 1); });
}

Status cuDeviceTotalMem_v2(std::size_t* bytes, int device) {
  return call([&] {
    gpu_of(device);
    *bytes = gpu_capacity();
  });
}

}  // extern "C"
}  // namespace sim
