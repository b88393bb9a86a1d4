// A stream is a thread with a queue.
#pragma once

#include <pthread.h>

#include <deque>
#include <functional>
#include <map>
#include <memory>
#include <vector>

#include "capture.h"
#include "context.h"

namespace sim {

struct Stream;

// Runs on the stream's thread, under the lock. A Status that it throws faults the context.
using Work = std::function<void()>;

// A point in a stream. An empty one has always passed.
struct Marker {
  std::shared_ptr<Stream> stream;
  std::uint64_t position = 0;

  bool passed() const;
};

struct Stream : std::enable_shared_from_this<Stream> {
  enum class Kind { kLegacy, kPerThread, kBlocking, kNonBlocking };

  Stream(Context& context, Kind kind) : context(context), kind(kind) {}

  // Queues the work, or drops it if the stream is being captured.
  Marker enqueue(Work work, Marker after = {});
  // As `enqueue`, for the work that CUDA_LAUNCH_BLOCKING makes synchronous.
  Marker launch(Work work);
  // Lets the thread end once the queue is empty.
  void retire();

  Marker tail() { return {shared_from_this(), submitted}; }
  bool busy() const { return finished < submitted; }
  // Whether the legacy stream's rules order the two.
  bool ordered_with(const Stream& other) const;

  Context& context;
  const Kind kind;
  const pthread_t creator = pthread_self();
  int priority = 0;
  bool retired = false;
  std::shared_ptr<Capture> capture;
  std::uint64_t submitted = 0;
  std::uint64_t finished = 0;

 private:
  struct Operation {
    std::vector<Marker> after;
    Work work;
  };

  void serve();
  void run(Operation operation);

  std::deque<Operation> queue_;
  std::condition_variable_any wake_;
  bool has_thread_ = false;
};

// Every stream that is open or has work left, by handle.
using Streams = std::map<void*, std::shared_ptr<Stream>>;

// The stream that a handle means on this thread. Its context is checked.
std::shared_ptr<Stream> stream_of(void* handle);

// Waits for the marker, then reports any fault of its context.
void finish(const Marker& marker);
// Waits for what is queued now in one context or, given null, in the whole process.
void finish_work(const Context* context = nullptr);
// Waits for all of the process's work, and meanwhile lets no thread queue more.
void stall_process();
// Polls, with the lock released between tries, until the condition holds or the context faults.
void poll_until(const Context& context, const std::function<bool()>& condition);

void drop_streams(const Context& context);

}  // namespace sim
