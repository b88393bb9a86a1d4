// Legacy IPC handles, for memory and for events.
#include <sys/stat.h>
#include <unistd.h>

#include <cstring>

#include "api.h"
#include "capability.h"
#include "device.h"
#include "event.h"
#include "region.h"

namespace sim {
namespace {

enum Subject : std::uint64_t { kMemory = 0x6d656d6f7279, kEvent = 0x6576656e74 };

struct Ticket {
  Block::Name block;
  std::uint64_t pid;
  std::uint64_t shm;  // Which /dev/shm the owner of an event sees.
  std::uint64_t unused;
  std::uint64_t checksum;

  std::uint64_t digest(Subject subject) const {
    std::uint64_t sum = subject;
    for (std::uint64_t word : {block.id, block.size, block.cost,
                               static_cast<std::uint64_t>(block.gpu), pid, shm, unused}) {
      sum = (sum ^ word) * 0x9e3779b97f4a7c15 + 1;
    }
    return sum;
  }
};
static_assert(sizeof(Ticket) == sizeof(IpcHandle));

std::uint64_t shm_identity() {
  struct stat status = {};
  stat("/dev/shm", &status);
  return status.st_dev;
}

IpcHandle issue(Subject subject, const Block& block) {
  need("ipc");
  Ticket ticket = {block.name(), static_cast<std::uint64_t>(getpid()),
                   subject == kEvent ? shm_identity() : 0, 0, 0};
  ticket.checksum = ticket.digest(subject);
  IpcHandle handle;
  std::memcpy(&handle, &ticket, sizeof handle);
  return handle;
}

std::shared_ptr<Block> redeem(Subject subject, const IpcHandle& handle) {
  need("ipc");
  Ticket ticket;
  std::memcpy(&ticket, &handle, sizeof ticket);
  require(ticket.checksum == ticket.digest(subject));
  // The driver knows a process by its pid alone, so it takes an equal pid in another pid namespace
  // for itself.
  require(ticket.pid != static_cast<std::uint64_t>(getpid()), kInvalidContext);
  require(subject == kMemory || ticket.shm == shm_identity(), kMapFailed);
  auto block = Block::open(ticket.block);
  require(block != nullptr, kInvalidHandle);
  return block;
}

Region* already_open(const Block& block, const Context& context) {
  for (auto& [start, region] : the<Regions>()) {
    if (region.kind == Region::Kind::kOpened && region.context == &context &&
        region.block->name().id == block.name().id) {
      return &region;
    }
  }
  return nullptr;
}

// Some drivers take a new allocation for the freed one whose place it has, while that is mapped.
bool has_stale_mapping() {
  for (const auto& [start, region] : the<Regions>()) {
    if (region.kind == Region::Kind::kOpened && region.block->is_orphan()) return true;
  }
  return false;
}

}  // namespace

extern "C" {

Status cuIpcGetMemHandle(IpcHandle* handle, Address address) {
  return call([&] {
    current_context();
    const Region* region = region_at(address);
    require(region && region->kind == Region::Kind::kLegacy);
    require(!region->is_odd(), kNotSupported);
    *handle = issue(kMemory, *region->block);
  });
}

Status cuIpcOpenMemHandle_v2(Address* address, IpcHandle handle, unsigned flags) {
  return call([&] {
    Context& context = current_context();
    require(flags <= 1);
    const auto block = as_imported(redeem(kMemory, handle));
    const int device = device_of(static_cast<int>(block->name().gpu));
    require(device == context.device || (flags && are_peers(context.device, device)),
            kPeerAccessUnsupported);
    require(!setting("CUDASIM_REFUSES_HANDLES", 0), kInvalidHandle);
    require(device == context.device || !setting("CUDASIM_PEER_OPENS_FAIL", 0), kMapFailed);
    Region* region = already_open(*block, context);
    require(region || !setting("CUDASIM_STILL_MAPPED", 0) || !has_stale_mapping(), kAlreadyMapped);
    if (!region) region = &add_region(Region::Kind::kOpened, block, &context);
    ++region->opens;
    *address = region->start;
  });
}

Status cuIpcCloseMemHandle(Address address) {
  return call([&] {
    current_context();
    if (region_starting(address, Region::Kind::kOpened).opens == 1) stall_process();
    // Another thread may have opened or closed it during the stall.
    if (--region_starting(address, Region::Kind::kOpened).opens == 0) remove_region(address);
  });
}

Status cuIpcGetEventHandle(IpcHandle* handle, void* event_handle) {
  return call([&] {
    const auto event = event_of(event_handle);
    require(event->shared != nullptr, kInvalidHandle);
    *handle = issue(kEvent, *event->shared);
  });
}

Status cuIpcOpenEventHandle(void** event, IpcHandle handle) {
  return call([&] {
    current_context();
    *event = add_event(Event::kInterprocess | Event::kDisableTiming, redeem(kEvent, handle));
  });
}

}  // extern "C"
}  // namespace sim
