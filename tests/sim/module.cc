// The one kernel that runs: cudashare's own, from its source, one thread after another.
#include <algorithm>
#include <cmath>
#include <cstring>
#include <list>

#include "api.h"
#include "region.h"
#include "stream.h"

namespace sim {
namespace {

// What the kernel takes from CUDA.

#define DEVICE inline
#define KERNEL
#define UNROLL
#define ROLLED

struct Index {
  unsigned x;
};
thread_local Index blockIdx, threadIdx;

// The memory that a running launch has looked up. It holds no lock between look-ups.
class Memory {
 public:
  explicit Memory(const Context& context) : context_(context) {}

  char* at(Address address, std::size_t size, Access needed) {
    require(address % size == 0, kMisalignedAddress);
    Window& window = needed == kRead ? read_ : written_;
    if (address < window.start || address + size > window.end) {
      std::lock_guard guard(big_lock);
      const Region* region = region_at(address);
      require(region && address + size <= region->end() &&
                  (region->access_from(context_) & needed) == needed,
              kIllegalAddress);
      char* data = region->block ? region->block->data() : reinterpret_cast<char*>(region->start);
      window = {region->start, region->end(), data, region->block};
    }
    return window.data + (address - window.start);
  }

  // So that memory which goes during a launch faults the next block.
  void forget() { read_.end = written_.end = 0; }

 private:
  struct Window {
    Address start = 0, end = 0;
    char* data = nullptr;
    std::shared_ptr<Block> block;
  };

  const Context& context_;
  Window read_, written_;
};
thread_local Memory* memory;

template <class T>
T load(Address address) {
  T value;
  // No access is wider than 16 bytes.
  constexpr std::size_t kStep = std::min<std::size_t>(sizeof value, 16);
  for (std::size_t done = 0; done < sizeof value; done += kStep) {
    std::memcpy(reinterpret_cast<char*>(&value) + done, memory->at(address + done, kStep, kRead),
                kStep);
  }
  return value;
}

template <class T>
void store(Address address, T value) {
  std::memcpy(memory->at(address, sizeof value, kReadWrite), &value, sizeof value);
}

float __uint_as_float(unsigned bits) {
  float value;
  std::memcpy(&value, &bits, sizeof value);
  return value;
}

unsigned __float_as_uint(float value) {
  unsigned bits;
  std::memcpy(&bits, &value, sizeof bits);
  return bits;
}

// cvt.f32.f16
float half_to_float(std::uint16_t bits) {
  const int exponent = bits >> 10 & 31, fraction = bits & 1023;
  const float size = exponent == 31  ? (fraction ? NAN : INFINITY)
                     : exponent == 0 ? std::ldexp(fraction, -24)
                                     : std::ldexp(1024 + fraction, exponent - 25);
  return bits >> 15 ? -size : size;
}

// cvt.rn.f16.f32
std::uint16_t float_to_half(float value) {
  if (std::isnan(value)) return 0x7fff;
  const float size = std::min(std::fabs(value), 65536.0f);
  const int exponent = std::max(std::ilogb(size), -14);
  const int steps = static_cast<int>(std::nearbyint(std::ldexp(size, 10 - exponent)));
  return std::signbit(value) << 15 | (((exponent + 14) << 10) + steps);
}

#include "../../cpp/kernel/moves.cu"

constexpr char kName[] = "cudashare_moves";

// Its handle also stands for its one function.
struct Module {
  const Context* context;
};

Module* find_module(void* handle) {
  for (Module& module : the<std::list<Module>>()) {
    if (&module == handle) return &module;
  }
  return nullptr;
}

void run(const Context& context, unsigned blocks, unsigned threads, Address target, Address rows,
         Address index) {
  Memory reached(context);
  memory = &reached;
  Unlocked unlocked;
  for (blockIdx.x = 0; blockIdx.x < blocks; ++blockIdx.x, reached.forget()) {
    for (threadIdx.x = 0; threadIdx.x < threads; ++threadIdx.x) {
      cudashare_moves(target, rows, index);
    }
  }
}

std::atomic<std::uint64_t> launches;

}  // namespace

extern "C" {

std::uint64_t cudasim_launches() { return launches; }

Status cuModuleLoadData(void** handle, const char* image) {
  if (!std::strstr(image, ".entry cudashare_moves(")) return refuse_kernel();
  return call([&] {
    const Context& context = current_context();
    require(!setting("CUDASIM_NO_JIT", 0), kJitDisabled);
    finish_work();
    *handle = &the<std::list<Module>>().emplace_back(Module{&context});
  });
}

Status cuModuleGetFunction(void** function, void* handle, const char* name) {
  return call([&] {
    require(find_module(handle), kInvalidHandle);
    require(std::strcmp(name, kName) == 0, kNotFound);
    *function = handle;
  });
}

Status cuModuleUnload(void* handle) {
  return call([&] {
    require(find_module(handle), kInvalidHandle);
    the<std::list<Module>>().remove_if([&](const Module& module) { return &module == handle; });
  });
}

Status cuLaunchKernel(void* function, unsigned blocks, unsigned grid_y, unsigned grid_z,
                      unsigned threads, unsigned block_y, unsigned block_z, unsigned, void* handle,
                      Address** arguments, void** extra) {
  return call([&] {
    const Module* module = find_module(function);
    if (!module) throw refuse_kernel();
    const auto stream = stream_of(handle);
    require(module->context == &stream->context, kInvalidHandle);
    require(blocks > 0 && blocks < 1u << 31 && threads > 0 && threads <= kThreads);
    require(grid_y == 1 && grid_z == 1 && block_y == 1 && block_z == 1 && arguments && !extra);
    stream->launch([=, &context = stream->context, target = *arguments[0], rows = *arguments[1],
                    index = *arguments[2]] { run(context, blocks, threads, target, rows, index); });
    ++launches;
  });
}

}  // extern "C"
}  // namespace sim
