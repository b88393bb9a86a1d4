// Graph capture: only the state that decides which calls break one. Captured work is dropped.
#pragma once

#include <pthread.h>

namespace sim {

struct Context;
struct Stream;

struct Capture {
  enum Mode : int { kGlobal, kThreadLocal, kRelaxed };

  Mode mode;
  const Stream* origin;
  pthread_t thread = pthread_self();
  bool invalidated = false;
};

// Each of these breaks the captures that the call conflicts with, and then fails the call.

// For calls that the calling thread's capture mode may forbid.
void unsafe_during_capture();
// For calls that need the stream's real queue, in any mode.
void refuse_if_capturing(const Stream& stream);
// For calls that need all of the context's queues, in any mode.
void refuse_if_capturing(const Context& context);

}  // namespace sim
