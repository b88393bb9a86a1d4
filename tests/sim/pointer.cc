// What the driver says about an address.
#include <cstring>

#include "api.h"
#include "capability.h"
#include "region.h"
#include "vmm.h"

namespace sim {
namespace {

using Kind = Region::Kind;

constexpr int kHostMemory = 1, kDeviceMemory = 2;

std::size_t width_of(PointerAttribute attribute) {
  switch (attribute) {
    case kMemoryType:
    case kIsManaged:
    case kDeviceOrdinal:
    case kIsLegacyIpcCapable:
    case kMapped:
    case kIsRdmaCapable:
    case kAccessFlags:
      return 4;
    case kPointerContext:
    case kDevicePointer:
    case kHostPointer:
    case kBufferId:
    case kRangeStart:
    case kRangeSize:
    case kAllowedHandleTypes:
    case kMempoolHandle:
      return 8;
  }
  throw kInvalidValue;
}

std::uint64_t value_of(PointerAttribute attribute, const Region& region, Address address) {
  const Range range =
      region.kind == Kind::kVmm ? reservation_at(address) : Range{region.start, region.size};
  switch (attribute) {
    case kPointerContext:
      return reinterpret_cast<Address>(region.context);
    case kMemoryType:
      return region.on_host() ? kHostMemory : kDeviceMemory;
    case kDevicePointer:
      return address;
    case kHostPointer:
      return region.block ? 0 : address;
    case kBufferId:
      return region.buffer_id;
    case kIsManaged:
      return region.kind == Kind::kManaged;
    case kDeviceOrdinal:
      return region.device;
    case kIsLegacyIpcCapable:
      return claims("ipc") && !region.is_odd() &&
             (region.kind == Kind::kLegacy || region.kind == Kind::kOpened);
    case kIsRdmaCapable:
      return region.physical ? region.physical->rdma : region.kind == Kind::kLegacy && has("rdma");
    case kAccessFlags:
      return region.access_from(current_context());
    case kRangeStart:
      return range.start;
    case kRangeSize:
      return range.size;
    case kMapped:
      return 1;
    case kAllowedHandleTypes:
      return region.physical ? region.physical->handle_types : 0;
    case kMempoolHandle:
      return region.kind == Kind::kPool ? reinterpret_cast<Address>(pool_of(region.device)) : 0;
  }
  throw kInvalidValue;
}

void describe(void* out, PointerAttribute attribute, const Region* region, Address address) {
  const std::uint64_t value = region ? value_of(attribute, *region, address) : 0;
  std::memcpy(out, &value, width_of(attribute));
}

}  // namespace

extern "C" {

Status cuPointerGetAttribute(void* value, PointerAttribute attribute, Address address) {
  return call([&] {
    require(region_at(address));
    describe(value, attribute, region_at(address), address);
  });
}

Status cuPointerGetAttributes(unsigned count, const PointerAttribute* attributes, void** values,
                              Address address) {
  return call([&] {
    for (unsigned i = 0; i < count; ++i)
      describe(values[i], attributes[i], region_at(address), address);
  });
}

Status cuMemGetAddressRange_v2(Address* start, std::size_t* size, Address address) {
  return call([&] {
    current_context();
    const Region* region = region_at(address);
    require(region, kNotFound);
    if (start) *start = region->start;
    if (size) *size = region->size;
  });
}

}  // extern "C"
}  // namespace sim
