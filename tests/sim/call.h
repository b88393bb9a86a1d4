// What every driver call shares: one lock over all of the process's state, and the settings.
#pragma once

#include <atomic>
#include <condition_variable>
#include <cstdint>
#include <cstdlib>
#include <mutex>
#include <new>
#include <type_traits>

#include "status.h"

namespace sim {

using Address = std::uint64_t;

constexpr std::size_t kMiB = 1 << 20;
constexpr std::size_t kGranularity = 2 * kMiB;

constexpr std::size_t round_up(std::size_t size, std::size_t unit) {
  return (size + unit - 1) / unit * unit;
}

inline long setting(const char* name, long otherwise) {
  const char* value = std::getenv(name);
  return value && *value ? std::atol(value) : otherwise;
}

// The process's one T. It is made on first use, so that preloading costs nothing, and never
// destroyed, since stream threads and other libraries' destructors run until the very end.
template <class T>
T& the() {
  static T* const instance = new T;
  return *instance;
}

// Set by cuInit, and cleared in a forked child, where the lock may be held for good.
inline std::atomic<bool> initialized;
inline std::mutex big_lock;

// Notified whenever something that a thread may wait for has changed.
struct Progress : std::condition_variable_any {};

template <class Condition>
void wait_until(Condition condition) {
  the<Progress>().wait(big_lock, condition);
}

// Lets other threads in for a scope.
struct Unlocked {
  Unlocked() { big_lock.unlock(); }
  Unlocked(const Unlocked&) = delete;
  ~Unlocked() { big_lock.lock(); }
};

// Runs the body of a driver call under the lock. The body returns a Status or nothing.
template <class Body>
Status call(Body body) {
  if (!initialized) return kNotInitialized;
  std::lock_guard guard(big_lock);
  try {
    if constexpr (std::is_void_v<decltype(body())>) {
      body();
      return kSuccess;
    } else {
      return body();
    }
  } catch (Status status) {
    return status;
  } catch (const std::bad_alloc&) {
    return kOutOfMemory;
  }
}

}  // namespace sim
