// Virtual memory management. None of it needs a context or waits for a stream.
#include "vmm.h"

#include <algorithm>
#include <vector>

#include "capability.h"
#include "device.h"
#include "region.h"

namespace sim {

struct Location {
  int type;
  int id;
};

struct AllocationProperties {
  int type;
  int handle_types;
  Location location;
  void* win32_metadata;
  unsigned char flags[8];
};

struct AccessDescription {
  Location location;
  int access;
};

namespace {

using Handle = std::uint64_t;
using Handles = std::map<Handle, std::shared_ptr<Physical>>;

constexpr int kPinnedAllocation = 1;
constexpr int kDeviceLocation = 1;
constexpr int kFdHandle = 1;
constexpr int kFabricHandle = 8;
constexpr int kRdmaFlag = 1;  // Its place among the flags.

Handle retain(const std::shared_ptr<Physical>& physical) {
  const auto handle = reinterpret_cast<Handle>(physical.get());
  the<Handles>()[handle] = physical;
  ++physical->references;
  return handle;
}

std::shared_ptr<Physical> physical_of(Handle handle) {
  const auto found = the<Handles>().find(handle);
  require(found != the<Handles>().end());
  return found->second;
}

int gpu_for(const AllocationProperties* properties) {
  need("vmm");
  require(properties && properties->type == kPinnedAllocation &&
          properties->location.type == kDeviceLocation);
  return gpu_of(properties->location.id);
}

// The mappings that tile the range exactly.
std::vector<Region*> mappings_in(Address start, std::size_t size) {
  std::vector<Region*> mappings;
  for (Address at = start; at - start < size; at = mappings.back()->end()) {
    mappings.push_back(&region_starting(at, Region::Kind::kVmm));
  }
  require(!mappings.empty() && mappings.back()->end() == start + size);
  return mappings;
}

}  // namespace

extern "C" {

Status cuMemGetAllocationGranularity(std::size_t* granularity,
                                     const AllocationProperties* properties, int) {
  return call([&] {
    gpu_for(properties);
    *granularity = kGranularity;
  });
}

Status cuMemCreate(Handle* handle, std::size_t size, const AllocationProperties* properties,
                   std::uint64_t flags) {
  return call([&] {
    const int gpu = gpu_for(properties);
    require(!(properties->handle_types & kFabricHandle) || setting("CUDASIM_FABRIC", 0),
            kNotPermitted);
    require(size > 0 && size % kGranularity == 0 && flags == 0 &&
            !(properties->handle_types & ~(kFdHandle | kFabricHandle)));
    if (properties->handle_types & kFdHandle) need("descriptors");
    const bool rdma = properties->flags[kRdmaFlag];
    if (rdma) need("rdma");
    *handle = retain(std::make_shared<Physical>(Physical{
        Block::create(gpu, size, size), device_of(gpu), properties->handle_types, false, rdma}));
  });
}

Status cuMemRelease(Handle handle) {
  return call([&] {
    if (--physical_of(handle)->references == 0) the<Handles>().erase(handle);
  });
}

Status cuMemRetainAllocationHandle(Handle* handle, Address address) {
  return call([&] {
    need("vmm");
    const Region* region = region_at(address);
    require(region && region->physical);
    *handle = retain(region->physical);
  });
}

Status cuMemGetAllocationPropertiesFromHandle(AllocationProperties* properties, Handle handle) {
  return call([&] {
    const auto physical = physical_of(handle);
    *properties = {kPinnedAllocation,
                   physical->handle_types,
                   {kDeviceLocation, physical->device},
                   nullptr,
                   {0, physical->rdma}};
  });
}

Status cuMemExportToShareableHandle(int* fd, Handle handle, int type, std::uint64_t flags) {
  return call([&] {
    const auto physical = physical_of(handle);
    require(type == kFdHandle && flags == 0 && physical->handle_types & kFdHandle &&
            !physical->imported);
    *fd = physical->block->export_fd();
  });
}

Status cuMemImportFromShareableHandle(Handle* handle, std::intptr_t fd, int type) {
  return call([&] {
    need("vmm");
    need("descriptors");
    require(type == kFdHandle, kNotSupported);
    const auto block = Block::import_fd(static_cast<int>(fd));
    require(block != nullptr, kUnknown);
    const int device = device_of(static_cast<int>(block->name().gpu));
    *handle =
        retain(std::make_shared<Physical>(Physical{as_imported(block), device, kFdHandle, true}));
  });
}

Status cuMemAddressReserve(Address* start, std::size_t size, std::size_t alignment, Address,
                           std::uint64_t flags) {
  return call([&] {
    need("vmm");
    require(size > 0 && size % kGranularity == 0 && !(alignment & (alignment - 1)) && flags == 0);
    *start = reserve_addresses(size, std::max(alignment, kGranularity));
  });
}

Status cuMemAddressFree(Address start, std::size_t size) {
  return call([&] {
    const Range reservation = reservation_at(start);
    require(size > 0 && reservation.start == start && reservation.size == size &&
            !overlaps_region(start, size));
    release_addresses(start);
  });
}

Status cuMemMap(Address start, std::size_t size, std::size_t offset, Handle handle,
                std::uint64_t flags) {
  return call([&] {
    const auto physical = physical_of(handle);
    require(size > 0 && size % kGranularity == 0 && start % kGranularity == 0 && flags == 0);
    require(offset == 0 && size == physical->block->name().size, kNotSupported);
    const Range reservation = reservation_at(start);
    require(start + size <= reservation.start + reservation.size && !overlaps_region(start, size));
    Region& region = add_region(Region::Kind::kVmm, start, size, physical->device, nullptr);
    region.access = kNoAccess;
    region.block = physical->block;
    region.physical = physical;
  });
}

Status cuMemUnmap(Address start, std::size_t size) {
  return call([&] {
    for (const Region* region : mappings_in(start, size)) remove_region(region->start);
  });
}

Status cuMemSetAccess(Address start, std::size_t size, const AccessDescription* descriptions,
                      std::size_t count) {
  return call([&] {
    require(descriptions && count > 0);
    for (Region* region : mappings_in(start, size)) {
      for (std::size_t i = 0; i < count; ++i) {
        const auto [location, access] = descriptions[i];
        require(location.type == kDeviceLocation &&
                (access == kNoAccess || access == kRead || access == kReadWrite));
        const bool own = location.id == region->device;
        require(own || are_peers(location.id, region->device), kInvalidDevice);
        (own ? region->access : region->peer_access[location.id]) = static_cast<Access>(access);
      }
    }
  });
}

}  // extern "C"
}  // namespace sim
