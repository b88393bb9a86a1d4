#include "event.h"

#include <algorithm>

#include "api.h"
#include "device.h"

namespace sim {
namespace {

using Events = std::map<void*, std::shared_ptr<Event>>;

// A recorder that dies leaves `reached` behind for good, and its waiters hang as on a real GPU.
struct Counters {
  std::atomic<std::uint64_t> recorded;
  std::atomic<std::uint64_t> reached;
};

Counters& counters(const Block& block) { return *reinterpret_cast<Counters*>(block.data()); }

// Tells whether the event's latest record, as of now, has been reached.
std::function<bool()> latest_record(const Event& event) {
  if (!event.shared) return [marker = event.marker] { return marker.passed(); };
  return [block = event.shared, count = counters(*event.shared).recorded.load()] {
    return counters(*block).reached >= count;
  };
}

std::shared_ptr<Event> event_for_host(void* handle) {
  const auto event = event_of(handle);
  if (const auto capture = event->capture.lock()) {
    capture->invalidated = true;
    throw kCapturedEvent;
  }
  unsafe_during_capture();
  return event;
}

}  // namespace

void* add_event(unsigned flags, std::shared_ptr<Block> shared) {
  const auto event = std::make_shared<Event>(current_context(), flags);
  event->shared = std::move(shared);
  the<Events>()[event.get()] = event;
  return event.get();
}

std::shared_ptr<Event> event_of(void* handle) {
  const auto found = the<Events>().find(handle);
  require(found != the<Events>().end(), kInvalidHandle);
  found->second->context.check();
  return found->second;
}

void drop_events(const Context& context) {
  Events& events = the<Events>();
  for (auto it = events.begin(); it != events.end();) {
    it = &it->second->context == &context ? events.erase(it) : std::next(it);
  }
}

extern "C" {

Status cuEventCreate(void** handle, unsigned flags) {
  return call([&] {
    const bool interprocess = flags & Event::kInterprocess;
    require(flags < 8 && (!interprocess || flags & Event::kDisableTiming));
    const int gpu = gpu_of(current_context().device);
    *handle = add_event(flags, interprocess ? Block::create(gpu, sizeof(Counters), 0) : nullptr);
  });
}

Status cuEventDestroy_v2(void* handle) {
  return call([&] { the<Events>().erase(event_of(handle).get()); });
}

Status cuEventRecord(void* handle, void* stream_handle) {
  return call([&] {
    const auto event = event_of(handle);
    const auto stream = stream_of(stream_handle);
    require(&event->context == &stream->context, kInvalidHandle);
    const auto count = std::make_shared<std::uint64_t>();
    event->marker = stream->enqueue([event, count] {
      event->time = std::chrono::steady_clock::now();
      if (!event->shared) return;
      auto& reached = counters(*event->shared).reached;
      reached = std::max(reached.load(), *count);
    });
    // Only a record that was really queued counts. Its work cannot run before this call ends.
    if (event->shared && !stream->capture) *count = ++counters(*event->shared).recorded;
    event->capture = stream->capture;
  });
}

Status cuEventQuery(void* handle) {
  return call([&] { return latest_record(*event_for_host(handle))() ? kSuccess : kNotReady; });
}

Status cuEventSynchronize(void* handle) {
  return call([&] {
    const auto event = event_for_host(handle);
    if (event->shared) {
      poll_until(event->context, latest_record(*event));
    } else {
      wait_until(latest_record(*event));
    }
    event->context.check();
  });
}

Status cuEventElapsedTime(float* milliseconds, void* start_handle, void* end_handle) {
  return call([&] {
    const auto start = event_for_host(start_handle), end = event_for_host(end_handle);
    for (const auto& event : {start, end}) {
      require(event->marker.stream && !(event->flags & Event::kDisableTiming), kInvalidHandle);
      require(event->marker.passed(), kNotReady);
    }
    *milliseconds = std::chrono::duration<float, std::milli>(end->time - start->time).count();
  });
}

Status cuStreamWaitEvent(void* stream_handle, void* handle, unsigned) {
  return call([&] {
    const auto event = event_of(handle);
    const auto stream = stream_of(stream_handle);
    if (const auto capture = event->capture.lock()) {
      if (stream->kind == Stream::Kind::kLegacy) {
        capture->invalidated = true;
        throw kCaptureImplicit;
      }
      stream->capture = capture;
    } else if (stream->capture && event->marker.stream) {
      stream->capture->invalidated = true;
      throw kCaptureIsolation;
    } else if (event->shared) {
      stream->enqueue([&context = stream->context, reached = latest_record(*event)] {
        poll_until(context, reached);
      });
    } else {
      stream->enqueue([] {}, event->marker);
    }
  });
}

}  // extern "C"
}  // namespace sim
