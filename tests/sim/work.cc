// What a stream can do: copies, memsets, writing and awaiting a word, and a delay.
//
// An address is checked when the work is queued and looked up again when it runs, so memory that
// was unmapped in between faults the context.
#include <algorithm>
#include <chrono>
#include <cstring>
#include <string>

#include "api.h"
#include "capability.h"
#include "region.h"
#include "stream.h"

namespace sim {
namespace {

constexpr unsigned kWaitGeq = 0, kWaitEq = 1, kWaitAnd = 2, kWaitNor = 3;

// Contiguous bytes that the CPU can reach, valid while `block` is held.
struct Piece {
  char* data;
  std::size_t size;
  std::shared_ptr<Block> block;
};

// Who touches memory. The driver can copy another GPU's allocation with no access to it, by way of
// the host, but not a VMM mapping.
struct User {
  const Context* context;
  bool is_copy = false;

  Access access_to(const Region& region) const {
    const bool staged = is_copy && region.kind != Region::Kind::kVmm;
    return staged ? region.access : region.access_from(*context);
  }
};

// As much of the range as lies in its first region.
Piece reach(User user, Address address, std::size_t size, Access needed) {
  const Region* region = region_at(address);
  require(region && (user.access_to(*region) & needed) == needed, kIllegalAddress);
  char* data = region->block ? region->block->data() + (address - region->start)
                             : reinterpret_cast<char*>(address);
  return {data, std::min(size, region->end() - address), region->block};
}

// A range lies in one allocation, or in VMM mappings side by side.
void check_range(Address start, std::size_t size) {
  for (Address at = start; at - start < size;) {
    const Region* region = region_at(at);
    require(region && region->access != kNoAccess &&
            (at == start || region->kind == Region::Kind::kVmm));
    at = region->end();
  }
}

bool is_pageable(Address address) { return !is_device_address(address) && !region_at(address); }

// One end of a copy.
struct End {
  End(const Context& context, Address address, std::size_t size)
      : user{&context, true}, address(address), pageable(is_pageable(address)) {
    context.check();
    require(address != 0);
    if (pageable) return;
    check_range(address, size);
    require(user.access_to(*region_at(address)) != kNoAccess);
  }

  Piece piece(std::size_t offset, std::size_t size, Access needed) const {
    if (pageable) return {reinterpret_cast<char*>(address + offset), size, nullptr};
    return reach(user, address + offset, size, needed);
  }

  User user;
  Address address;
  bool pageable;
};

void transfer(const End& to, const End& from, std::size_t size) {
  for (std::size_t done = 0; done < size;) {
    const Piece source = from.piece(done, size - done, kRead);
    const Piece target = to.piece(done, source.size, kReadWrite);
    done += target.size;
    Unlocked unlocked;
    std::memmove(target.data, source.data, target.size);
  }
}

// Whether one of these contexts would reach that end by peer access, where that loses the bytes.
bool is_lost(Address end, std::initializer_list<const Context*> users) {
  const Region* region = region_at(end);
  if (!region || !region->block || !setting("CUDASIM_BROKEN_PEERS", 0)) return false;
  return std::any_of(users.begin(), users.end(), [&](const Context* user) {
    return user->device != region->device && region->access_from(*user) != kNoAccess;
  });
}

std::atomic<std::uint64_t> device_copies;

enum Route { kAnyRoute = 0, kFromDevice = 1, kToDevice = 2, kDeviceToDevice = 3 };
enum class Timing { kSync, kAsync };

// Follows the documented rules: a copy between devices never waits, a copy into pageable memory
// always does, and an asynchronous copy out of pageable memory takes its bytes at once.
// Each end is reached from the stream's context, unless a peer copy names another.
Status copy(Address target, Address source, std::size_t size, void* handle, Route route,
            Timing timing, const Context* to_context = nullptr,
            const Context* from_context = nullptr) {
  return call([&] {
    const auto stream = stream_of(handle);
    if (size == 0) return;
    End to(to_context ? *to_context : stream->context, target, size);
    End from(from_context ? *from_context : stream->context, source, size);
    require(!(route & kToDevice && to.pageable) && !(route & kFromDevice && from.pageable));
    const bool on_device = is_device_address(target) && is_device_address(source);
    device_copies += on_device;
    const bool waits = to.pageable || (timing == Timing::kSync && !on_device);

    std::shared_ptr<std::string> staged;
    if (from.pageable && !waits) {
      Unlocked unlocked;
      staged = std::make_shared<std::string>(reinterpret_cast<const char*>(source), size);
      from.address = reinterpret_cast<Address>(staged->data());
    }
    const auto users = {to.user.context, from.user.context};
    if (is_lost(target, users) || is_lost(source, users)) size = 0;
    const Marker marker = stream->launch([to, from, size, staged] { transfer(to, from, size); });
    if (waits) finish(marker);
  });
}

template <class Element>
Status fill(Address start, Element value, std::size_t count, void* handle) {
  return call([&] {
    const auto stream = stream_of(handle);
    const std::size_t size = count * sizeof value;
    require(start % sizeof value == 0);
    check_range(start, size);
    stream->launch([=, user = User{&stream->context}] {
      for (std::size_t done = 0; done < size;) {
        const Piece piece = reach(user, start + done, size - done, kReadWrite);
        done += piece.size;
        Unlocked unlocked;
        if constexpr (sizeof value == 1) {
          std::memset(piece.data, value, piece.size);
        } else {
          std::fill_n(reinterpret_cast<Element*>(piece.data), piece.size / sizeof value, value);
        }
      }
    });
  });
}

template <class Word>
std::atomic<Word>& word_at(const Context& context, Address address, Access needed) {
  return *reinterpret_cast<std::atomic<Word>*>(
      reach({&context}, address, sizeof(Word), needed).data);
}

template <class Word>
Status write_value(void* handle, Address address, Word value, unsigned flags) {
  return call([&] {
    const auto stream = stream_of(handle);
    if (sizeof value == 8) need("stream_ops");
    require(address % sizeof value == 0 && flags <= 1);
    check_range(address, sizeof value);
    stream->enqueue(
        [=, &context = stream->context] { word_at<Word>(context, address, kReadWrite) = value; });
  });
}

bool satisfies(std::uint64_t word, unsigned comparison, std::uint64_t value) {
  switch (comparison) {
    case kWaitGeq:
      return static_cast<std::int64_t>(word - value) >= 0;
    case kWaitEq:
      return word == value;
    case kWaitAnd:
      return word & value;
    default:
      return ~(word | value);
  }
}

}  // namespace

Status delay(void* handle, unsigned milliseconds) {
  return call([&] {
    const auto stream = stream_of(handle);
    stream->launch([&context = stream->context, milliseconds] {
      the<Progress>().wait_for(big_lock, std::chrono::milliseconds(milliseconds),
                               [&] { return context.fault != kSuccess; });
    });
  });
}

extern "C" {

std::uint64_t cudasim_device_copies() { return device_copies; }

Status cuMemcpy(Address to, Address from, std::size_t size) {
  return copy(to, from, size, nullptr, kAnyRoute, Timing::kSync);
}

Status cuMemcpyHtoD_v2(Address to, Address from, std::size_t size) {
  return copy(to, from, size, nullptr, kToDevice, Timing::kSync);
}

Status cuMemcpyDtoH_v2(Address to, Address from, std::size_t size) {
  return copy(to, from, size, nullptr, kFromDevice, Timing::kSync);
}

Status cuMemcpyDtoD_v2(Address to, Address from, std::size_t size) {
  return copy(to, from, size, nullptr, kDeviceToDevice, Timing::kSync);
}

Status cuMemcpyAsync(Address to, Address from, std::size_t size, void* stream) {
  return copy(to, from, size, stream, kAnyRoute, Timing::kAsync);
}

Status cuMemcpyHtoDAsync_v2(Address to, Address from, std::size_t size, void* stream) {
  return copy(to, from, size, stream, kToDevice, Timing::kAsync);
}

Status cuMemcpyDtoHAsync_v2(Address to, Address from, std::size_t size, void* stream) {
  return copy(to, from, size, stream, kFromDevice, Timing::kAsync);
}

Status cuMemcpyDtoDAsync_v2(Address to, Address from, std::size_t size, void* stream) {
  return copy(to, from, size, stream, kDeviceToDevice, Timing::kAsync);
}

Status cuMemcpyPeerAsync(Address to, Context* to_context, Address from, Context* from_context,
                         std::size_t size, void* stream) {
  if (!to_context || !from_context) return kInvalidContext;
  return copy(to, from, size, stream, kDeviceToDevice, Timing::kAsync, to_context, from_context);
}

Status cuMemsetD8_v2(Address to, unsigned char value, std::size_t count) {
  return fill(to, value, count, nullptr);
}

Status cuMemsetD8Async(Address to, unsigned char value, std::size_t count, void* stream) {
  return fill(to, value, count, stream);
}

Status cuMemsetD32Async(Address to, std::uint32_t value, std::size_t count, void* stream) {
  return fill(to, value, count, stream);
}

Status cuStreamWriteValue32_v2(void* stream, Address address, std::uint32_t value, unsigned flags) {
  return write_value(stream, address, value, flags);
}

Status cuStreamWriteValue64_v2(void* stream, Address address, std::uint64_t value, unsigned flags) {
  return write_value(stream, address, value, flags);
}

Status cuStreamWaitValue64_v2(void* handle, Address address, std::uint64_t value, unsigned flags) {
  return call([&] {
    const auto stream = stream_of(handle);
    need("stream_ops");
    require(address % sizeof value == 0 && flags <= kWaitNor);
    check_range(address, sizeof value);
    stream->enqueue([&context = stream->context, address, value, flags] {
      poll_until(context, [&] {
        return satisfies(word_at<std::uint64_t>(context, address, kRead), flags, value);
      });
    });
  });
}

}  // extern "C"
}  // namespace sim
