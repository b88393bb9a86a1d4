// The driver calls that the runtime is built on, and the structs that they take.
#pragma once

#include "call.h"

namespace sim {

struct Context;

struct Uuid {
  unsigned char bytes[16];
};

struct IpcHandle {
  unsigned char bytes[64];
};

enum PointerAttribute : int {
  kPointerContext = 1,
  kMemoryType = 2,
  kDevicePointer = 3,
  kHostPointer = 4,
  kBufferId = 7,
  kIsManaged = 8,
  kDeviceOrdinal = 9,
  kIsLegacyIpcCapable = 10,
  kRangeStart = 11,
  kRangeSize = 12,
  kMapped = 13,
  kAllowedHandleTypes = 14,
  kIsRdmaCapable = 15,
  kAccessFlags = 16,
  kMempoolHandle = 17,
};

constexpr int kDriverVersion = 13020;

// Queues a stand-in for a kernel of that length.
Status delay(void* stream, unsigned milliseconds);

// Says that a kernel cannot run.
Status refuse_kernel();

extern "C" {

Status cuInit(unsigned flags);
Status cuDeviceGetCount(int* count);
Status cuDeviceGetName(char* name, int length, int device);
Status cuDeviceGetUuid_v2(Uuid* uuid, int device);
Status cuDeviceGetAttribute(int* value, int attribute, int device);
Status cuDeviceGetPCIBusId(char* id, int length, int device);
Status cuDeviceCanAccessPeer(int* can, int device, int peer);
Status cuDeviceTotalMem_v2(std::size_t* bytes, int device);

Status cuDevicePrimaryCtxRetain(Context** context, int device);
Status cuCtxGetCurrent(Context** context);
Status cuCtxSetCurrent(Context* context);
Status cuCtxGetDevice(int* device);
Status cuCtxEnablePeerAccess(Context* peer, unsigned flags);
Status cuCtxSynchronize();

Status cuStreamCreateWithPriority(void** stream, unsigned flags, int priority);
Status cuStreamDestroy_v2(void* stream);
Status cuStreamGetFlags(void* stream, unsigned* flags);
Status cuStreamGetPriority(void* stream, int* priority);
Status cuStreamQuery(void* stream);
Status cuStreamSynchronize(void* stream);
Status cuLaunchHostFunc(void* stream, void (*function)(void*), void* argument);
Status cuStreamBeginCapture_v2(void* stream, int mode);
Status cuStreamEndCapture(void* stream, void** graph);
Status cuStreamIsCapturing(void* stream, int* state);
Status cuThreadExchangeStreamCaptureMode(int* mode);

Status cuEventCreate(void** event, unsigned flags);
Status cuEventDestroy_v2(void* event);
Status cuEventRecord(void* event, void* stream);
Status cuEventQuery(void* event);
Status cuEventSynchronize(void* event);
Status cuEventElapsedTime(float* milliseconds, void* start, void* end);
Status cuStreamWaitEvent(void* stream, void* event, unsigned flags);

Status cuMemAlloc_v2(Address* address, std::size_t size);
Status cuMemAllocManaged(Address* address, std::size_t size, unsigned flags);
Status cuMemFree_v2(Address address);
Status cuMemAllocAsync(Address* address, std::size_t size, void* stream);
Status cuMemFreeAsync(Address address, void* stream);
Status cuDeviceGetDefaultMemPool(void** pool, int device);
Status cuMemPoolGetAttribute(void* pool, int attribute, void* value);
Status cuMemGetInfo_v2(std::size_t* free, std::size_t* total);
Status cuMemHostAlloc(Address* address, std::size_t size, unsigned flags);
Status cuMemFreeHost(Address address);
Status cuMemHostRegister_v2(Address address, std::size_t size, unsigned flags);
Status cuMemHostUnregister(Address address);
Status cuMemHostGetDevicePointer_v2(Address* device_address, Address address, unsigned flags);
Status cuPointerGetAttributes(unsigned count, const PointerAttribute* attributes, void** values,
                              Address address);

Status cuMemcpy(Address to, Address from, std::size_t size);
Status cuMemcpyAsync(Address to, Address from, std::size_t size, void* stream);
Status cuMemcpyPeerAsync(Address to, Context* to_context, Address from, Context* from_context,
                         std::size_t size, void* stream);
Status cuMemsetD8Async(Address to, unsigned char value, std::size_t size, void* stream);

Status cuIpcGetMemHandle(IpcHandle* handle, Address address);
Status cuIpcOpenMemHandle_v2(Address* address, IpcHandle handle, unsigned flags);
Status cuIpcCloseMemHandle(Address address);
Status cuIpcGetEventHandle(IpcHandle* handle, void* event);
Status cuIpcOpenEventHandle(void** event, IpcHandle handle);

}  // extern "C"
}  // namespace sim
