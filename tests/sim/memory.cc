// Allocating and freeing device, managed and pinned memory, and registering host memory.
#include <sys/mman.h>
#include <unistd.h>

#include "api.h"
#include "capability.h"
#include "device.h"
#include "region.h"
#include "stream.h"

namespace sim {
namespace {

using Kind = Region::Kind;

constexpr unsigned kRegisterReadOnly = 8;
constexpr int kPopulateRead = 22, kPopulateWrite = 23;  // MADV_POPULATE_*, from Linux 5.14
constexpr int kFirstPoolCounter = 5;                    // Lower attributes are settings.

// The driver packs small allocations together and gives the others whole pages.
std::shared_ptr<Block> allocate_block(const Context& context, std::size_t size) {
  require(size > 0);
  return Block::create(gpu_of(context.device), size,
                       round_up(size, size > kMiB ? kGranularity : 512));
}

Address allocate_on_host(Kind kind, std::size_t size) {
  Context& context = current_context();
  unsafe_during_capture();
  require(size > 0);
  void* mapping = mmap(nullptr, size, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
  require(mapping != MAP_FAILED, kOutOfMemory);
  return add_region(kind, reinterpret_cast<Address>(mapping), size, context.device, &context).start;
}

void free_when_idle(Address address, Kind kind) {
  const Context& context = current_context();
  unsafe_during_capture();
  if (address == 0) return;
  region_starting(address, kind);
  finish_work();
  context.check();
  remove_region(address);
}

// Faults the pages in, as pinning does. An older kernel can only tell whether they are mapped.
bool can_pin(Address address, std::size_t size, bool writable) {
  const std::size_t lead = address % sysconf(_SC_PAGESIZE);
  void* page = reinterpret_cast<void*>(address - lead);
  const int advice = writable ? kPopulateWrite : kPopulateRead;
  const bool kernel_can_populate = madvise(nullptr, 0, advice) == 0;
  return kernel_can_populate ? madvise(page, lead + size, advice) == 0
                             : msync(page, lead + size, MS_ASYNC) == 0;
}

}  // namespace

extern "C" {

Status cuMemGetInfo_v2(std::size_t* free, std::size_t* total) {
  return call([&] {
    *free = free_bytes(gpu_of(current_context().device));
    *total = gpu_capacity();
  });
}

Status cuMemAlloc_v2(Address* address, std::size_t size) {
  return call([&] {
    Context& context = current_context();
    unsafe_during_capture();
    *address = add_region(Kind::kLegacy, allocate_block(context, size), &context).start;
  });
}

Status cuMemAllocManaged(Address* address, std::size_t size, unsigned) {
  return call([&] { *address = allocate_on_host(Kind::kManaged, size); });
}

Status cuMemFree_v2(Address address) {
  return call([&] {
    const Region* region = region_at(address);
    const bool other_kind =
        region && (region->kind == Kind::kManaged || region->kind == Kind::kPool);
    free_when_idle(address, other_kind ? region->kind : Kind::kLegacy);
  });
}

Status cuMemAllocAsync(Address* address, std::size_t size, void* stream) {
  return call([&] {
    const Context& context = stream_of(stream)->context;
    *address = size ? add_region(Kind::kPool, allocate_block(context, size), nullptr).start : 0;
  });
}

Status cuMemFreeAsync(Address address, void* stream) {
  return call([&] {
    if (address == 0) return;
    region_starting(address, Kind::kPool);
    stream_of(stream)->enqueue([address] { remove_region(address); });
  });
}

Status cuDeviceGetDefaultMemPool(void** pool, int device) {
  return call([&] { *pool = pool_of(device_of(gpu_of(device))); });
}

// A pool keeps nothing in reserve, so each of its counters is the bytes now in use.
Status cuMemPoolGetAttribute(void* pool, int attribute, void* value) {
  return call([&] {
    require(attribute >= kFirstPoolCounter, kNotSupported);
    std::uint64_t used = 0;
    for (const auto& [start, region] : the<Regions>()) {
      if (region.kind == Kind::kPool && pool_of(region.device) == pool) used += region.size;
    }
    *static_cast<std::uint64_t*>(value) = used;
  });
}

Status cuMemHostAlloc(Address* address, std::size_t size, unsigned) {
  return call([&] { *address = size ? allocate_on_host(Kind::kPinned, size) : 0; });
}

Status cuMemFreeHost(Address address) {
  return call([&] { free_when_idle(address, Kind::kPinned); });
}

Status cuMemHostRegister_v2(Address address, std::size_t size, unsigned flags) {
  return call([&] {
    Context& context = current_context();
    unsafe_during_capture();
    need("registration");
    const bool writable = !(flags & kRegisterReadOnly);
    require(address && size && flags < 16 && !is_device_address(address));
    require(!overlaps_region(address, size), kAlreadyRegistered);
    require(can_pin(address, size, writable));
    add_region(Kind::kRegistered, address, size, context.device, &context).access =
        writable ? kReadWrite : kRead;
  });
}

Status cuMemHostUnregister(Address address) {
  return call([&] {
    current_context();
    unsafe_during_capture();
    region_starting(address, Kind::kRegistered, kNotRegistered);
    stall_process();
    remove_region(address);
  });
}

Status cuMemHostGetDevicePointer_v2(Address* device_address, Address address, unsigned flags) {
  return call([&] {
    current_context();
    const Region* region = region_at(address);
    require(flags == 0 && region && region->on_host());
    *device_address = address;
  });
}

}  // extern "C"
}  // namespace sim
