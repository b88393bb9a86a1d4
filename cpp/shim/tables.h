// The functions that the core and a shim pass to each other. src/torch/tables.rs mirrors this.
// Those that return an int give 0 on success, and leave a message for `last_error` otherwise.
#pragma once

#include <cstddef>
#include <cstdint>

namespace cudashare {

constexpr uint32_t kTablesVersion = 6;
// Room for a token or a name, and its terminator.
constexpr size_t kTokenCapacity = 513;

// A tensor is a c10::TensorImpl, and a storage is a c10::Storage on the heap.
struct Layout {
  int32_t scalar_type;
  bool conjugate;
  bool negative;
  size_t dimensions;
  const int64_t* shape;
  const int64_t* strides;
  int64_t offset;
};

// The layout of a row-major tensor.
struct Dense {
  int32_t scalar_type;
  size_t dimensions;
  const int64_t* shape;
};

struct Bytes {
  void* data;
  size_t size;
  int32_t device;  // A GPU's ordinal, or -1 for the CPU.
  void* view;      // The core's handle, if the core made this storage.
};

struct Text {
  const char* data;
  size_t size;
};

// A dict of tensors or, with `is_dict` unset, one tensor and no key. They stay the shim's.
struct Entries {
  bool is_dict;
  size_t count;
  const Text* keys;
  void* const* tensors;
};

// Takes a result: each entry of a dict or, with `is_dict` unset, one tensor.
struct Sink {
  bool is_dict;
  void* result;
  // Takes over the tensor even if it fails.
  int (*put)(const Sink& sink, Text key, void* tensor);
};

// Optional arguments are null when absent.
struct Core {
  uint32_t version;
  const char* (*last_error)();
  void (*release)(void* view);
  int (*share)(const Entries& x, const int64_t* readers, const double* ttl, const bool* copy,
               char* token);
  int (*open)(Text source, const double* timeout, const bool* copy, const Text* device,
              const Sink& sink);
  int (*publish)(Text name, const Entries& x, const bool* copy, int64_t* version);
  int (*unpublish)(Text name);
  int (*empty)(const Dense& dense, Text device, const Sink& sink);
  int (*from_pointer)(uintptr_t address, const Dense& dense, bool copy, const Sink& sink);
  int (*open_ipc_handle)(Text handle, int64_t offset, const Dense& dense, int64_t device,
                         const Sink& sink);
  int (*open_writer)(Text channel, int64_t depth);
  int (*open_reader)(Text channel, Text mode, bool reconnect);
  int (*send)(Text channel, const Entries& x, int64_t* seq);
  // With `exactly`, the frame must be one tensor of that shape and dtype.
  int (*recv)(Text channel, const double* timeout, const Dense* exactly, const Sink& sink,
              char* source, int64_t* seq);
  int (*close)(Text channel);
  int (*is_copy)(void* tensor, bool* result);
  int (*share_memory)(void* tensor);
};

struct Shim {
  const char* (*last_error)();
  // Null past the last scalar type.
  const char* (*scalar_type_name)(int32_t scalar_type);
  // Fails with a phrase such as "a sparse tensor". The layout borrows from the tensor.
  int (*describe)(void* tensor, Layout* layout, Bytes* bytes, void** storage);
  // Initialises torch's CUDA for a GPU, or for the current one given -1, and gives its ordinal.
  int (*prepare_gpu)(int32_t* ordinal);
  // Takes over the view even if it fails.
  int (*make_storage)(const Bytes* bytes, void** storage);
  int (*make_tensor)(void* storage, const Layout* layout, void** tensor);
  // Gives up the tensor to `wrap`, which is libtorch_python's THPVariable_Wrap.
  int (*to_python)(void* tensor, void* wrap, void** object);
  void (*drop_storage)(void* storage);
  // Calls the CUDA allocator's `emptyCache`, which the core has found, and which may throw.
  int (*empty_cache)(void* allocator, void* method);
  // Through torch's warning handler, which may throw.
  int (*warn)(Text message);
};

}  // namespace cudashare

// Registers the operators. Returns null if the versions differ or torch refuses them.
extern "C" __attribute__((visibility("default"))) const cudashare::Shim* cudashare_shim_start(
    const cudashare::Core* core);
