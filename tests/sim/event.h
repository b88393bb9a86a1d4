#pragma once

#include <chrono>
#include <memory>

#include "stream.h"

namespace sim {

struct Event {
  enum Flag : unsigned { kDisableTiming = 2, kInterprocess = 4 };

  Event(Context& context, unsigned flags) : context(context), flags(flags) {}

  Context& context;
  const unsigned flags;
  Marker marker;
  std::chrono::steady_clock::time_point time;
  std::weak_ptr<Capture> capture;  // The capture that it was last recorded in, while that lasts.
  std::shared_ptr<Block> shared;   // An interprocess event's counters, which stand for `marker`.
};

// Gives the new event's handle.
void* add_event(unsigned flags, std::shared_ptr<Block> shared);
// The event's context is checked.
std::shared_ptr<Event> event_of(void* handle);
void drop_events(const Context& context);

}  // namespace sim
