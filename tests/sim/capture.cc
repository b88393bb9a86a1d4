#include "capture.h"

#include <utility>

#include "api.h"
#include "stream.h"

namespace sim {
namespace {

enum CaptureState : int { kNone, kActive, kInvalidated };

thread_local Capture::Mode thread_mode = Capture::kGlobal;

template <class Conflict>
void break_captures(Status status, Conflict conflicts) {
  bool broke = false;
  for (const auto& [handle, stream] : the<Streams>()) {
    if (stream->capture && conflicts(*stream)) broke = stream->capture->invalidated = true;
  }
  require(!broke, status);
}

bool depends_implicitly(const Stream& stream, const Stream& captured) {
  return stream.kind == Stream::Kind::kLegacy && stream.ordered_with(captured);
}

Capture::Mode checked_mode(int mode) {
  require(mode >= Capture::kGlobal && mode <= Capture::kRelaxed);
  return static_cast<Capture::Mode>(mode);
}

}  // namespace

void unsafe_during_capture() {
  if (thread_mode == Capture::kRelaxed) return;
  break_captures(kCaptureUnsupported, [](const Stream& stream) {
    const Capture& capture = *stream.capture;
    if (pthread_equal(capture.thread, pthread_self())) return capture.mode != Capture::kRelaxed;
    return capture.mode == Capture::kGlobal && thread_mode == Capture::kGlobal;
  });
}

void refuse_if_capturing(const Stream& stream) {
  break_captures(kCaptureUnsupported, [&](const Stream& other) { return &other == &stream; });
  break_captures(kCaptureImplicit,
                 [&](const Stream& other) { return depends_implicitly(stream, other); });
}

void refuse_if_capturing(const Context& context) {
  break_captures(kCaptureUnsupported,
                 [&](const Stream& other) { return &other.context == &context; });
}

extern "C" {

Status cuThreadExchangeStreamCaptureMode(int* mode) {
  return call([&] { *mode = std::exchange(thread_mode, checked_mode(*mode)); });
}

Status cuStreamBeginCapture_v2(void* handle, int mode) {
  return call([&] {
    const auto stream = stream_of(handle);
    require(stream->kind != Stream::Kind::kLegacy, kCaptureUnsupported);
    require(!stream->capture, kIllegalState);
    stream->capture = std::make_shared<Capture>(Capture{checked_mode(mode), stream.get()});
  });
}

Status cuStreamEndCapture(void* handle, void** graph) {
  return call([&] {
    const auto stream = stream_of(handle);
    const auto capture = stream->capture;
    require(capture != nullptr, kIllegalState);
    require(capture->origin == stream.get(), kCaptureUnmatched);
    require(capture->mode == Capture::kRelaxed || pthread_equal(capture->thread, pthread_self()),
            kCaptureWrongThread);
    for (const auto& [key, member] : the<Streams>()) {
      if (member->capture == capture) member->capture = nullptr;
    }
    // A graph is only a handle that is not null.
    if (graph) *graph = capture->invalidated ? nullptr : stream.get();
    return capture->invalidated ? kCaptureInvalidated : kSuccess;
  });
}

Status cuGraphDestroy(void* graph) {
  return call([&] { require(graph); });
}

Status cuStreamIsCapturing(void* handle, int* state) {
  return call([&] {
    const auto stream = stream_of(handle);
    for (const auto& [key, other] : the<Streams>()) {
      require(!other->capture || !depends_implicitly(*stream, *other), kCaptureImplicit);
    }
    *state = !stream->capture ? kNone : stream->capture->invalidated ? kInvalidated : kActive;
  });
}

}  // extern "C"
}  // namespace sim
