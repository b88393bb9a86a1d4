// Tokens, names and shareable memory. Include cudashare.hpp, and not this.
#pragma once

#include "value.hpp"

namespace cudashare {

struct ShareOptions : cudashare_share_options {
  ShareOptions() : cudashare_share_options CUDASHARE_SHARE_DEFAULTS {}
};

inline std::string share(const Value& x, const ShareOptions& options = {}) {
  char token[CUDASHARE_TOKEN_SIZE];
  throw_if_failed(cudashare_share(x.raw(), &options, CUDASHARE_TORCH_STREAM, token));
  return token;
}

// `source` is a token or a published name.
inline Value open(const std::string& source, double timeout = 10) {
  return Value::make(cudashare_open, detail::text(source), timeout, CUDASHARE_TORCH_STREAM);
}

struct OpenOptions : cudashare_open_options {
  OpenOptions() : cudashare_open_options CUDASHARE_OPEN_DEFAULTS {}
};

inline Value open(const std::string& source, const OpenOptions& options) {
  return Value::make(cudashare_open_with, detail::text(source), &options, CUDASHARE_TORCH_STREAM);
}

// How an opened value, or a tensor of it, came to this process.
inline cudashare_info info(const Value& x) {
  cudashare_info found = CUDASHARE_INFO_DEFAULTS;
  throw_if_failed(cudashare_info_of(x.raw(), &found));
  return found;
}

inline void revoke(const std::string& token) {
  throw_if_failed(cudashare_revoke(detail::text(token)));
}

// With no token, it waits for every counted one.
inline bool wait_opened(const std::optional<std::string>& token = {}, double timeout = kForever) {
  return detail::call<bool>(cudashare_wait_opened, token ? detail::text(*token) : nullptr, timeout);
}

inline bool wait_released(const std::string& token, double timeout = kForever) {
  return detail::call<bool>(cudashare_wait_released, detail::text(token), timeout);
}

inline void wait(const Value& x, double timeout = kForever) {
  throw_if_failed(cudashare_wait(x.raw(), timeout));
}

inline uint64_t publish(const std::string& name, const Value& x, const ShareOptions& options = {}) {
  return detail::call<uint64_t>(cudashare_publish, detail::text(name), x.raw(), &options,
                                CUDASHARE_TORCH_STREAM);
}

// Waits for a version above `after`, and returns it.
inline uint64_t wait_published(const std::string& name, uint64_t after = 0,
                               double timeout = kForever) {
  return detail::call<uint64_t>(cudashare_wait_published, detail::text(name), after, timeout);
}

inline void unpublish(const std::string& name) {
  throw_if_failed(cudashare_unpublish(detail::text(name)));
}

inline at::Tensor empty(c10::IntArrayRef shape, c10::ScalarType dtype, c10::Device device) {
  const auto layout = detail::layout(shape, dtype);
  return Value::make(cudashare_empty, &layout, detail::device(device), CUDASHARE_TORCH_STREAM)
      .tensor();
}

// Moves the storages of a tensor, or of several such as a module's parameters(), into memory like
// that of `empty`. A Value that was made from one counts as sharing it, for as long as it lives.
inline void share_memory_(c10::ArrayRef<at::Tensor> tensors) {
  std::vector<void*> impls;
  for (const auto& x : tensors) impls.push_back(x.unsafeGetTensorImpl());
  throw_if_failed(cudashare_torch_share_memory(impls.data(), impls.size()));
}

// A tensor over GPU memory of any context, which must outlive it, or else a finished copy.
inline at::Tensor from_pointer(void* data, c10::IntArrayRef shape, c10::ScalarType dtype,
                               bool copy = false) {
  const auto layout = detail::layout(shape, dtype);
  void* const stream = CUDASHARE_TORCH_STREAM;
  if (copy) return Value::make(cudashare_copy_device, data, &layout, stream).tensor();
  return Value::make(cudashare_wrap_device, data, &layout, nullptr, nullptr, stream).tensor();
}

// `stream` is a cudaStream_t.
inline void record_stream(const Value& x, void* stream) {
  throw_if_failed(cudashare_record_stream(x.raw(), stream));
}

inline uint64_t stat(const std::string& name) {
  return detail::call<uint64_t>(cudashare_stat, detail::text(name));
}

}  // namespace cudashare
