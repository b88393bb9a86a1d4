// The runtime's calls about memory.
#include "runtime.h"

namespace sim {

// The part of cudaPointerAttributes that CUDA 12 and 13 share.
struct PointerDescription {
  int type;
  int device;
  Address device_pointer;
  Address host_pointer;
};

extern "C" {

Status cudaMemGetInfo(std::size_t* free, std::size_t* total) {
  return in_context(cuMemGetInfo_v2, free, total);
}

Status cudaMalloc(Address* address, std::size_t size) {
  *address = 0;
  return size ? in_context(cuMemAlloc_v2, address, size) : noted(bind_context());
}

Status cudaMallocManaged(Address* address, std::size_t size, unsigned flags) {
  return in_context(cuMemAllocManaged, address, size, flags);
}

Status cudaFree(Address address) { return in_context(cuMemFree_v2, address); }

Status cudaMallocAsync(Address* address, std::size_t size, void* stream) {
  return in_context(cuMemAllocAsync, address, size, stream);
}

Status cudaFreeAsync(Address address, void* stream) {
  return in_context(cuMemFreeAsync, address, stream);
}

Status cudaDeviceGetDefaultMemPool(void** pool, int device) {
  return after_init(cuDeviceGetDefaultMemPool, pool, device);
}

Status cudaMemPoolGetAttribute(void* pool, int attribute, void* value) {
  return after_init(cuMemPoolGetAttribute, pool, attribute, value);
}

// A pool keeps nothing in reserve, so there is nothing to tune or trim.
Status cudaMemPoolSetAttribute(void*, int, void*) { return kSuccess; }
Status cudaMemPoolTrimTo(void*, std::size_t) { return kSuccess; }
// Only copies cross from a pool to another GPU here, and those need no access.
Status cudaMemPoolSetAccess(void*, const void*, std::size_t) { return kSuccess; }

Status cudaHostAlloc(Address* address, std::size_t size, unsigned flags) {
  return in_context(cuMemHostAlloc, address, size, flags);
}

Status cudaMallocHost(Address* address, std::size_t size) {
  return cudaHostAlloc(address, size, 0);
}

Status cudaFreeHost(Address address) { return in_context(cuMemFreeHost, address); }

Status cudaHostRegister(Address address, std::size_t size, unsigned flags) {
  return in_context(cuMemHostRegister_v2, address, size, flags);
}

Status cudaHostUnregister(Address address) { return in_context(cuMemHostUnregister, address); }

Status cudaHostGetDevicePointer(Address* device_address, Address address, unsigned flags) {
  return in_context(cuMemHostGetDevicePointer_v2, device_address, address, flags);
}

Status cudaPointerGetAttributes(PointerDescription* out, Address address) {
  constexpr int kManagedType = 3, kInvalidDeviceId = -2;
  constexpr PointerAttribute kWanted[] = {kMemoryType, kDeviceOrdinal, kDevicePointer, kHostPointer,
                                          kIsManaged};
  int managed = 0;
  void* values[] = {&out->type, &out->device, &out->device_pointer, &out->host_pointer, &managed};
  if (const Status status = after_init(cuPointerGetAttributes, 5, kWanted, values, address))
    return status;
  if (managed) out->type = kManagedType;
  if (out->type == 0) *out = {0, kInvalidDeviceId, 0, address};
  return kSuccess;
}

Status cudaMemcpy(Address to, Address from, std::size_t size, int) {
  return in_context(cuMemcpy, to, from, size);
}

Status cudaMemcpyAsync(Address to, Address from, std::size_t size, int, void* stream) {
  return in_context(cuMemcpyAsync, to, from, size, stream);
}

Status cudaMemcpyPeerAsync(Address to, int to_device, Address from, int from_device,
                           std::size_t size, void* stream) {
  return in_context([&] {
    Context *to_context, *from_context;
    if (const Status status = primary_context(&to_context, to_device)) return status;
    if (const Status status = primary_context(&from_context, from_device)) return status;
    return cuMemcpyPeerAsync(to, to_context, from, from_context, size, stream);
  });
}

Status cudaMemsetAsync(Address to, int value, std::size_t size, void* stream) {
  return in_context(cuMemsetD8Async, to, static_cast<unsigned char>(value), size, stream);
}

Status cudaMemset(Address to, int value, std::size_t size) {
  return cudaMemsetAsync(to, value, size, nullptr);
}

Status cudaIpcGetMemHandle(IpcHandle* handle, Address address) {
  return in_context(cuIpcGetMemHandle, handle, address);
}

Status cudaIpcOpenMemHandle(Address* address, IpcHandle handle, unsigned flags) {
  return in_context(cuIpcOpenMemHandle_v2, address, handle, flags);
}

Status cudaIpcCloseMemHandle(Address address) { return in_context(cuIpcCloseMemHandle, address); }

}  // extern "C"
}  // namespace sim
