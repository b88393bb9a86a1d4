// Primary and created contexts, and each thread's stack of them.
#include "context.h"

#include <list>

#include "api.h"
#include "device.h"
#include "event.h"
#include "region.h"
#include "stream.h"

namespace sim {
namespace {

constexpr std::size_t kFootprint = 520 * kMiB;
constexpr int kMaxDepth = 256;

// Plain data, because exit handlers still make calls after thread-local destructors have run.
thread_local Context* stack[kMaxDepth];
thread_local int depth;

Context* top() { return depth ? stack[depth - 1] : nullptr; }

void push(Context& context) {
  require(depth < kMaxDepth, kOutOfMemory);
  stack[depth++] = &context;
}

std::list<Context>& contexts() { return the<std::list<Context>>(); }

Context& known(Context* handle) {
  for (Context& context : contexts()) {
    if (&context == handle) return context;
  }
  throw kInvalidContext;
}

Context& add_context(int device, bool primary) {
  Context& context = contexts().emplace_back();
  context.device = device_of(gpu_of(device));
  context.primary = primary;
  return context;
}

Context& primary_of(int device) {
  gpu_of(device);
  for (Context& context : contexts()) {
    if (context.primary && context.device == device) return context;
  }
  return add_context(device, true);
}

void start(Context& context) {
  context.footprint = Block::create(gpu_of(context.device), 0, kFootprint);
  context.fault = kSuccess;
}

void destroy(Context& context) {
  finish_work(&context);
  drop_events(context);
  drop_streams(context);
  drop_regions(context);
  context.footprint = nullptr;
  context.peers.clear();
}

}  // namespace

Context& current_context() {
  require(top(), kInvalidContext);
  top()->check();
  return *top();
}

extern "C" {

Status cuDevicePrimaryCtxRetain(Context** handle, int device) {
  return call([&] {
    Context& context = primary_of(device);
    if (!context.footprint) start(context);
    ++context.retains;
    *handle = &context;
  });
}

Status cuDevicePrimaryCtxRelease_v2(int device) {
  return call([&] {
    Context& context = primary_of(device);
    require(context.retains > 0, kInvalidContext);
    if (--context.retains == 0) destroy(context);
  });
}

Status cuDevicePrimaryCtxGetState(int device, unsigned* flags, int* active) {
  return call([&] {
    *active = primary_of(device).footprint != nullptr;
    *flags = 0;
  });
}

Status cuCtxCreate_v2(Context** handle, unsigned, int device) {
  return call([&] {
    gpu_of(device);
    Context& context = add_context(device, false);
    start(context);
    push(context);
    *handle = &context;
  });
}

Status cuCtxCreate_v4(Context** handle, void*, unsigned flags, int device) {
  return cuCtxCreate_v2(handle, flags, device);
}

Status cuCtxDestroy_v2(Context* handle) {
  return call([&] {
    Context& context = known(handle);
    require(!context.primary && context.footprint, kInvalidContext);
    destroy(context);
    if (top() == &context) --depth;
  });
}

Status cuCtxGetCurrent(Context** handle) {
  return call([&] { *handle = top(); });
}

Status cuCtxSetCurrent(Context* handle) {
  return call([&] {
    Context* context = handle ? &known(handle) : nullptr;
    if (depth) --depth;
    if (context) push(*context);
  });
}

Status cuCtxPushCurrent_v2(Context* handle) {
  return call([&] { push(known(handle)); });
}

Status cuCtxPopCurrent_v2(Context** handle) {
  return call([&] {
    require(top(), kInvalidContext);
    if (handle) *handle = top();
    --depth;
  });
}

Status cuCtxGetDevice(int* device) {
  return call([&] {
    require(top(), kInvalidContext);
    require(top()->footprint != nullptr, kContextIsDestroyed);
    *device = top()->device;
  });
}

Status cuCtxGetId(Context* handle, std::uint64_t* id) {
  return call([&] {
    require(known(handle).footprint != nullptr, kContextIsDestroyed);
    *id = reinterpret_cast<std::uintptr_t>(handle);
  });
}

Status cuCtxEnablePeerAccess(Context* handle, unsigned flags) {
  return call([&] {
    Context &context = current_context(), &peer = known(handle);
    require(flags == 0);
    require(&peer != &context && peer.footprint, kInvalidContext);
    require(are_peers(context.device, peer.device), kPeerAccessUnsupported);
    require(context.peers.insert(&peer).second, kPeerAccessAlreadyEnabled);
  });
}

Status cuCtxSynchronize() {
  return call([&] {
    Context& context = current_context();
    refuse_if_capturing(context);
    finish_work(&context);
    context.check();
  });
}

}  // extern "C"
}  // namespace sim
