#include "stream.h"

#include <signal.h>

#include <algorithm>
#include <chrono>
#include <thread>

#include "api.h"

namespace sim {
namespace {

using std::chrono::microseconds;
using Kind = Stream::Kind;

constexpr std::uintptr_t kPerThreadHandle = 2;
constexpr unsigned kNonBlockingFlag = 1;
// A caller that gets this far ahead of its stream has to wait, as with a full hardware queue.
constexpr std::uint64_t kQueueLimit = 4096;

int stalls;

std::shared_ptr<Stream> add_stream(Context& context, Kind kind) {
  auto stream = std::make_shared<Stream>(context, kind);
  return the<Streams>()[stream.get()] = stream;
}

bool all_passed(const std::vector<Marker>& markers) {
  return std::all_of(markers.begin(), markers.end(), std::mem_fn(&Marker::passed));
}

// The unfinished work elsewhere that the legacy stream's rules put before this stream's next.
std::vector<Marker> implicit_predecessors(const Stream& stream) {
  std::vector<Marker> markers;
  for (const auto& [handle, other] : the<Streams>()) {
    if (other->busy() && stream.ordered_with(*other)) markers.push_back(other->tail());
  }
  return markers;
}

// What a query or a synchronisation of the stream covers.
std::vector<Marker> outstanding(Stream& stream) {
  refuse_if_capturing(stream);
  unsafe_during_capture();
  auto markers =
      stream.kind == Kind::kLegacy ? implicit_predecessors(stream) : std::vector<Marker>();
  markers.push_back(stream.tail());
  return markers;
}

// Signals go to the program's own threads, as they do with the driver.
void spawn_without_signals(std::function<void()> body) {
  sigset_t all, before;
  sigfillset(&all);
  sigdelset(&all, SIGSEGV);
  pthread_sigmask(SIG_SETMASK, &all, &before);
  std::thread(std::move(body)).detach();
  pthread_sigmask(SIG_SETMASK, &before, nullptr);
}

}  // namespace

bool Marker::passed() const { return !stream || stream->finished >= position; }

bool Stream::ordered_with(const Stream& other) const {
  return &context == &other.context && (kind == Kind::kLegacy) != (other.kind == Kind::kLegacy) &&
         kind != Kind::kNonBlocking && other.kind != Kind::kNonBlocking;
}

Marker Stream::enqueue(Work work, Marker after) {
  if (capture) {
    require(!capture->invalidated, kCaptureInvalidated);
    return {};
  }
  refuse_if_capturing(*this);
  wait_until([&] { return stalls == 0 && submitted - finished < kQueueLimit; });
  context.check();
  require(!retired, kInvalidHandle);

  Operation operation = {implicit_predecessors(*this), std::move(work)};
  if (!after.passed()) operation.after.push_back(std::move(after));
  queue_.push_back(std::move(operation));
  ++submitted;
  if (!has_thread_) spawn_without_signals([self = shared_from_this()] { self->serve(); });
  has_thread_ = true;
  wake_.notify_one();
  return tail();
}

Marker Stream::launch(Work work) {
  static const bool blocking = setting("CUDA_LAUNCH_BLOCKING", 0) == 1;
  const Marker marker = enqueue(std::move(work));
  if (blocking) finish(marker);
  return marker;
}

void Stream::retire() {
  retired = true;
  wake_.notify_one();
  if (!has_thread_) the<Streams>().erase(this);
}

void Stream::serve() {
  pthread_setname_np(pthread_self(), "cudasim-stream");
  std::lock_guard guard(big_lock);
  while (true) {
    wake_.wait(big_lock, [&] { return retired || !queue_.empty(); });
    if (queue_.empty()) break;
    run(std::move(queue_.front()));
    queue_.pop_front();
    ++finished;
    the<Progress>().notify_all();
  }
  the<Streams>().erase(this);
}

// After a fault the queue still drains, so that nobody waits for good, but nothing in it runs.
void Stream::run(Operation operation) {
  static const microseconds latency(setting("CUDASIM_DELAY_US", 0));
  wait_until([&] { return context.fault || all_passed(operation.after); });
  if (latency.count() > 0) {
    Unlocked unlocked;
    std::this_thread::sleep_for(latency);
  }
  if (context.fault) return;
  try {
    operation.work();
  } catch (Status status) {
    context.fault = status;
  }
}

std::shared_ptr<Stream> stream_of(void* handle) {
  const auto number = reinterpret_cast<std::uintptr_t>(handle);
  if (number > kPerThreadHandle) {
    const auto found = the<Streams>().find(handle);
    require(found != the<Streams>().end() && !found->second->retired, kInvalidHandle);
    found->second->context.check();
    return found->second;
  }
  Context& context = current_context();
  const Kind kind = number == kPerThreadHandle ? Kind::kPerThread : Kind::kLegacy;
  for (const auto& [key, stream] : the<Streams>()) {
    if (stream->kind != kind || &stream->context != &context || stream->retired) continue;
    if (kind == Kind::kLegacy || pthread_equal(stream->creator, pthread_self())) return stream;
  }
  return add_stream(context, kind);
}

void finish(const Marker& marker) {
  wait_until([&] { return marker.passed(); });
  if (marker.stream) marker.stream->context.check();
}

void finish_work(const Context* context) {
  std::vector<Marker> markers;
  for (const auto& [handle, stream] : the<Streams>()) {
    if (stream->busy() && (!context || context == &stream->context))
      markers.push_back(stream->tail());
  }
  wait_until([&] { return all_passed(markers); });
}

void stall_process() {
  ++stalls;
  finish_work();
  --stalls;
  the<Progress>().notify_all();
}

void poll_until(const Context& context, const std::function<bool()>& condition) {
  for (microseconds pause(10); !context.fault && !condition();) {
    Unlocked unlocked;
    std::this_thread::sleep_for(pause);
    pause = std::min(pause + microseconds(10), microseconds(1000));
  }
}

void drop_streams(const Context& context) {
  for (const auto& [handle, stream] : Streams(the<Streams>())) {
    if (&stream->context == &context) stream->retire();
  }
}

extern "C" {

Status cuStreamCreateWithPriority(void** handle, unsigned flags, int priority) {
  return call([&] {
    require(flags <= kNonBlockingFlag);
    const auto stream = add_stream(current_context(), flags ? Kind::kNonBlocking : Kind::kBlocking);
    stream->priority = priority;
    *handle = stream.get();
  });
}

Status cuStreamCreate(void** handle, unsigned flags) {
  return cuStreamCreateWithPriority(handle, flags, 0);
}

Status cuStreamDestroy_v2(void* handle) {
  return call([&] {
    const auto stream = stream_of(handle);
    require(stream.get() == handle, kInvalidHandle);
    stream->capture = nullptr;
    stream->retire();
  });
}

Status cuStreamGetFlags(void* handle, unsigned* flags) {
  return call(
      [&] { *flags = stream_of(handle)->kind == Kind::kNonBlocking ? kNonBlockingFlag : 0; });
}

Status cuStreamGetPriority(void* handle, int* priority) {
  return call([&] { *priority = stream_of(handle)->priority; });
}

Status cuStreamGetCtx(void* handle, Context** context) {
  return call([&] { *context = &stream_of(handle)->context; });
}

Status cuStreamQuery(void* handle) {
  return call([&] { return all_passed(outstanding(*stream_of(handle))) ? kSuccess : kNotReady; });
}

Status cuStreamSynchronize(void* handle) {
  return call([&] {
    for (const Marker& marker : outstanding(*stream_of(handle))) finish(marker);
  });
}

Status cuLaunchHostFunc(void* handle, void (*function)(void*), void* argument) {
  return call([&] {
    stream_of(handle)->enqueue([=] {
      Unlocked unlocked;
      function(argument);
    });
  });
}

}  // extern "C"
}  // namespace sim
