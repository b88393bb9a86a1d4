// A "gpu" is a place in the machine. A "device" is an ordinal, after CUDA_VISIBLE_DEVICES.
#pragma once

#include <string>

namespace sim {

constexpr int kMaxGpus = 16;

int gpu_count();
std::string gpu_uuid_text(int gpu);

int gpu_of(int device);
// Fails with kInvalidDevice if this process cannot see the GPU.
int device_of(int gpu);

// Whether one device can be given access to the other's memory.
bool are_peers(int device, int other);

}  // namespace sim
