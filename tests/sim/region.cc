#include "region.h"

#include <sys/mman.h>

#include <vector>

#include "device.h"

namespace sim {
namespace {

constexpr std::size_t kArenaSize = std::size_t{4} << 40;

struct Arena {
  Arena() {
    void* mapping =
        mmap(nullptr, kArenaSize, PROT_NONE, MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE, -1, 0);
    require(mapping != MAP_FAILED, kOutOfMemory);
    madvise(mapping, kArenaSize, MADV_DONTDUMP);
    start = reinterpret_cast<Address>(mapping);
  }
  Address start;
  std::map<Address, std::size_t> reserved;
};

std::uint64_t last_buffer_id;

}  // namespace

Access Region::access_from(const Context& user) const {
  if (!block) return access;
  // An opened handle is mapped for the GPU that opened it, which may be a peer of the memory's.
  if (kind == Kind::kOpened) return context->device == user.device ? access : kNoAccess;
  if (device == user.device || user.peers.count(context)) return access;
  const auto found = peer_access.find(user.device);
  return found == peer_access.end() ? kNoAccess : found->second;
}

Address reserve_addresses(std::size_t size, std::size_t alignment) {
  require(size <= kArenaSize && alignment <= kArenaSize, kOutOfMemory);
  Arena& arena = the<Arena>();
  Address start = round_up(arena.start, alignment);
  for (const auto& [taken, length] : arena.reserved) {
    if (start + size <= taken) break;
    start = round_up(taken + length, alignment);
  }
  require(start + size <= arena.start + kArenaSize, kOutOfMemory);
  arena.reserved[start] = size;
  return start;
}

void release_addresses(Address start) { the<Arena>().reserved.erase(start); }

bool is_device_address(Address address) { return address - the<Arena>().start < kArenaSize; }

Range reservation_at(Address address) {
  const auto& reserved = the<Arena>().reserved;
  const auto next = reserved.upper_bound(address);
  if (next == reserved.begin()) return {};
  const auto [start, size] = *std::prev(next);
  return address - start < size ? Range{start, size} : Range{};
}

Region& add_region(Region::Kind kind, Address start, std::size_t size, int device,
                   Context* context) {
  return the<Regions>()[start] = {kind, start, size, device, context, ++last_buffer_id};
}

Region& add_region(Region::Kind kind, std::shared_ptr<Block> block, Context* context) {
  const int device = device_of(static_cast<int>(block->name().gpu));
  const std::size_t size = block->name().size;
  Region& region = add_region(kind, reserve_addresses(size), size, device, context);
  region.block = std::move(block);
  return region;
}

void remove_region(Address start) {
  const auto node = the<Regions>().extract(start);
  if (!node) return;
  switch (node.mapped().kind) {
    case Region::Kind::kLegacy:
    case Region::Kind::kOpened:
    case Region::Kind::kPool:
      release_addresses(start);
      break;
    case Region::Kind::kManaged:
    case Region::Kind::kPinned:
      munmap(reinterpret_cast<void*>(start), node.mapped().size);
      break;
    case Region::Kind::kVmm:
    case Region::Kind::kRegistered:
      break;
  }
}

void drop_regions(const Context& context) {
  std::vector<Address> starts;
  for (const auto& [start, region] : the<Regions>()) {
    if (region.context == &context) starts.push_back(start);
  }
  for (Address start : starts) remove_region(start);
}

Region* region_at(Address address) {
  const auto next = the<Regions>().upper_bound(address);
  if (next == the<Regions>().begin()) return nullptr;
  Region& region = std::prev(next)->second;
  return address < region.end() ? &region : nullptr;
}

Region& region_starting(Address start, Region::Kind kind, Status otherwise) {
  Region* region = region_at(start);
  require(region && region->start == start && region->kind == kind, otherwise);
  return *region;
}

bool overlaps_region(Address start, std::size_t size) {
  const auto next = the<Regions>().upper_bound(start);
  return region_at(start) || (next != the<Regions>().end() && next->first - start < size);
}

}  // namespace sim
