// The process's unified address space: every range of addresses that CUDA knows.
#pragma once

#include <map>
#include <memory>

#include "context.h"

namespace sim {

struct Physical;

enum Access : int { kNoAccess = 0, kRead = 1, kReadWrite = 3 };

struct Region {
  enum class Kind { kLegacy, kOpened, kPool, kVmm, kManaged, kPinned, kRegistered };

  Kind kind;
  Address start;
  std::size_t size;
  int device;
  Context* context;  // Null for pool and VMM memory, which belong to the device.
  std::uint64_t buffer_id;
  Access access = kReadWrite;
  std::shared_ptr<Block> block = {};        // The bytes, unless they are at `start` itself.
  std::shared_ptr<Physical> physical = {};  // kVmm
  int opens = 0;                            // kOpened
  std::map<int, Access> peer_access = {};   // kVmm, by device

  // What a kernel of that context may do with it.
  Access access_from(const Context& user) const;
  bool is_odd() const { return static_cast<long>(size) == setting("CUDASIM_ODD_SIZE", 0); }
  Address end() const { return start + size; }
  bool on_host() const { return kind == Kind::kPinned || kind == Kind::kRegistered; }
};

using Regions = std::map<Address, Region>;

// Device addresses come from one PROT_NONE arena, lowest first, so they are soon reused.
Address reserve_addresses(std::size_t size, std::size_t alignment = kGranularity);
void release_addresses(Address start);
bool is_device_address(Address address);

struct Range {
  Address start;
  std::size_t size;
};

// The reservation around a device address. It is empty if there is none.
Range reservation_at(Address address);

Region& add_region(Region::Kind kind, Address start, std::size_t size, int device,
                   Context* context);
// Gives a block an address of its own.
Region& add_region(Region::Kind kind, std::shared_ptr<Block> block, Context* context);
void remove_region(Address start);
void drop_regions(const Context& context);

// The region around an address, or null.
Region* region_at(Address address);
// The region of that kind which starts exactly there. Anything else is `otherwise`.
Region& region_starting(Address start, Region::Kind kind, Status otherwise = kInvalidValue);
bool overlaps_region(Address start, std::size_t size);

// A pool's handle, which also stands for its device.
inline void* pool_of(int device) { return reinterpret_cast<void*>(0x1000 + 0x10L * device); }

}  // namespace sim
