// The runtime's calls about streams and events.
#include "runtime.h"

namespace sim {
extern "C" {

// Not part of CUDA: queues a stand-in for a kernel of that length.
Status cudasim_delay(void* stream, unsigned milliseconds) {
  return in_context(delay, stream, milliseconds);
}

Status cudaStreamCreateWithPriority(void** stream, unsigned flags, int priority) {
  return in_context(cuStreamCreateWithPriority, stream, flags, priority);
}

Status cudaStreamCreateWithFlags(void** stream, unsigned flags) {
  return cudaStreamCreateWithPriority(stream, flags, 0);
}

Status cudaStreamCreate(void** stream) { return cudaStreamCreateWithFlags(stream, 0); }

Status cudaStreamDestroy(void* stream) { return after_init(cuStreamDestroy_v2, stream); }

Status cudaStreamGetFlags(void* stream, unsigned* flags) {
  return in_context(cuStreamGetFlags, stream, flags);
}

Status cudaStreamGetPriority(void* stream, int* priority) {
  return in_context(cuStreamGetPriority, stream, priority);
}

Status cudaStreamQuery(void* stream) { return in_context(cuStreamQuery, stream); }

Status cudaStreamSynchronize(void* stream) { return in_context(cuStreamSynchronize, stream); }

Status cudaStreamWaitEvent(void* stream, void* event, unsigned flags) {
  return in_context(cuStreamWaitEvent, stream, event, flags);
}

Status cudaLaunchHostFunc(void* stream, void (*function)(void*), void* argument) {
  return in_context(cuLaunchHostFunc, stream, function, argument);
}

Status cudaStreamBeginCapture(void* stream, int mode) {
  return in_context(cuStreamBeginCapture_v2, stream, mode);
}

Status cudaStreamEndCapture(void* stream, void** graph) {
  return in_context(cuStreamEndCapture, stream, graph);
}

Status cudaStreamIsCapturing(void* stream, int* state) {
  return in_context(cuStreamIsCapturing, stream, state);
}

// The graph and its nodes, which later arguments ask for, do not exist here.
Status cudaStreamGetCaptureInfo(void* stream, int* state, std::uint64_t* id) {
  if (id) *id = reinterpret_cast<std::uint64_t>(stream);
  return cudaStreamIsCapturing(stream, state);
}

Status cudaStreamGetCaptureInfo_v2(void* stream, int* state, std::uint64_t* id) {
  return cudaStreamGetCaptureInfo(stream, state, id);
}

Status cudaThreadExchangeStreamCaptureMode(int* mode) {
  return after_init(cuThreadExchangeStreamCaptureMode, mode);
}

Status cudaEventCreateWithFlags(void** event, unsigned flags) {
  return in_context(cuEventCreate, event, flags);
}

Status cudaEventCreate(void** event) { return cudaEventCreateWithFlags(event, 0); }

Status cudaEventDestroy(void* event) { return after_init(cuEventDestroy_v2, event); }

Status cudaEventRecord(void* event, void* stream) {
  return in_context(cuEventRecord, event, stream);
}

Status cudaEventRecordWithFlags(void* event, void* stream, unsigned) {
  return cudaEventRecord(event, stream);
}

Status cudaEventQuery(void* event) { return after_init(cuEventQuery, event); }

Status cudaEventSynchronize(void* event) { return after_init(cuEventSynchronize, event); }

Status cudaEventElapsedTime(float* milliseconds, void* start, void* end) {
  return after_init(cuEventElapsedTime, milliseconds, start, end);
}

Status cudaIpcGetEventHandle(IpcHandle* handle, void* event) {
  return in_context(cuIpcGetEventHandle, handle, event);
}

Status cudaIpcOpenEventHandle(void** event, IpcHandle handle) {
  return in_context(cuIpcOpenEventHandle, event, handle);
}

}  // extern "C"
}  // namespace sim
