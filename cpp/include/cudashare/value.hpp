// A tensor, a scalar, or a tree of them. Include cudashare.hpp, and not this.
#pragma once

#include <ATen/core/Tensor.h>
#include <c10/core/impl/DeviceGuardImplInterface.h>

#include <algorithm>
#include <map>
#include <memory>
#include <optional>
#include <string>
#include <type_traits>
#include <utility>
#include <vector>

namespace cudashare {

// A timeout is in seconds.
inline constexpr double kForever = CUDASHARE_FOREVER;

namespace detail {

template <typename T>
using Owned = std::unique_ptr<T, void (*)(T*)>;

// Calls a function whose last argument is its result.
template <typename Result, typename Function, typename... Arguments>
Result call(Function function, Arguments... arguments) {
  Result result;
  throw_if_failed(function(arguments..., &result));
  return result;
}

[[noreturn]] inline void refuse(const std::string& why) {
  Error error("InvalidArgumentError: " + why);
  error.status = CUDASHARE_INVALID_ARGUMENT;
  throw error;
}

inline const char* text(const std::string& text) {
  if (text.find('\0') != std::string::npos) refuse("a name, key or token contains a null byte");
  return text.c_str();
}

inline int32_t device(std::optional<c10::Device> device) {
  if (!device) return CUDASHARE_ANY_DEVICE;
  if (device->is_cpu()) return CUDASHARE_CPU;
  if (!device->is_cuda()) refuse("device must be cpu or cuda, not " + device->str());
  if (device->has_index()) return device->index();
  return c10::impl::getDeviceGuardImpl(c10::kCUDA)->getDevice().index();
}

// It borrows the shape.
inline cudashare_layout layout(c10::IntArrayRef shape, c10::ScalarType dtype) {
  const auto name = call<const char*>(cudashare_torch_dtype, static_cast<int32_t>(dtype));
  return {name, shape.size(), shape.data(), nullptr};
}

inline at::Tensor adopt(void* tensor) {
  using Pointer = c10::intrusive_ptr<c10::TensorImpl, c10::UndefinedTensorImpl>;
  return tensor ? at::Tensor(Pointer::reclaim(static_cast<c10::TensorImpl*>(tensor)))
                : at::Tensor();
}

inline at::Tensor tensor(const cudashare_value* value) {
  return adopt(call<void*>(cudashare_to_torch, &value, size_t{1}));
}

}  // namespace detail

// It converts from each of the things that it can be. A copy shares its tensors' memory.
class Value {
 public:
  using Dict = std::vector<std::pair<std::string, Value>>;

  // None.
  Value() = default;
  Value(const at::Tensor& x) : Value(make(cudashare_from_torch, x.unsafeGetTensorImpl())) {}
  Value(const std::string& text) : Value(make_bytes(CUDASHARE_STR, text)) {}
  Value(const char* text) : Value(std::string(text)) {}
  template <typename T, typename = std::enable_if_t<std::is_arithmetic_v<T>>>
  Value(T number)
      : Value(std::is_same_v<T, bool> ? make(cudashare_make_bool, static_cast<bool>(number))
              : std::is_integral_v<T> ? make(cudashare_make_int, static_cast<int64_t>(number))
                                      : make(cudashare_make_float, static_cast<double>(number))) {}
  Value(const std::map<std::string, at::Tensor>& tensors)
      : Value(dict(Dict(tensors.begin(), tensors.end()))) {}

  static Value bytes(const std::string& bytes) { return make_bytes(CUDASHARE_BYTES, bytes); }
  static Value list(const std::vector<Value>& items) { return tree(CUDASHARE_LIST, {}, items); }
  static Value tuple(const std::vector<Value>& items) { return tree(CUDASHARE_TUPLE, {}, items); }
  static Value dict(const Dict& entries) {
    std::vector<Value> keys, items;
    for (const auto& [key, item] : entries) {
      keys.emplace_back(key);
      items.push_back(item);
    }
    return tree(CUDASHARE_DICT, keys, items);
  }

  // Takes over the result of a function of the C ABI.
  template <typename Function, typename... Arguments>
  static Value make(Function function, Arguments... arguments) {
    Value value;
    value.raw_.reset(detail::call<cudashare_value*>(function, arguments...), cudashare_free);
    return value;
  }
  static Value clone(const cudashare_value* borrowed) { return make(cudashare_clone, borrowed); }

  // For the C ABI.
  const cudashare_value* raw() const {
    static const auto* const none = detail::call<cudashare_value*>(cudashare_make_none);
    return raw_ ? raw_.get() : none;
  }

  cudashare_kind kind() const { return static_cast<cudashare_kind>(cudashare_kind_of(raw())); }

  // The same memory. The tensor keeps it alive, as the value does.
  at::Tensor tensor() const { return detail::tensor(raw()); }
  // For a dict from str to tensors. Those that shared a storage still do.
  std::map<std::string, at::Tensor> tensors() const {
    if (kind() != CUDASHARE_DICT) detail::refuse("this value is not a dict");
    std::vector<Value> items;
    for (size_t index = 0; index < size(); ++index) items.push_back(at(index));
    std::vector<void*> impls(size());
    const int status = cudashare_to_torch(raws(items).data(), size(), impls.data());
    std::vector<at::Tensor> made(size());
    std::transform(impls.begin(), impls.end(), made.begin(), detail::adopt);
    throw_if_failed(status);
    std::map<std::string, at::Tensor> tensors;
    for (size_t index = 0; index < size(); ++index) tensors[key(index).as_string()] = made[index];
    return tensors;
  }
  int64_t as_int() const { return detail::call<int64_t>(cudashare_as_int, raw()); }
  double as_float() const { return detail::call<double>(cudashare_as_float, raw()); }
  // For a str or bytes.
  std::string as_string() const {
    const char* data;
    const auto size = detail::call<size_t>(cudashare_as_bytes, raw(), &data);
    return {data, size};
  }

  // The items of a list, tuple or dict.
  size_t size() const { return cudashare_count(raw()); }
  Value at(size_t index) const {
    return clone(detail::call<const cudashare_value*>(cudashare_item, raw(), index, nullptr));
  }
  Value at(const std::string& key) const {
    return clone(detail::call<const cudashare_value*>(cudashare_get, raw(), detail::text(key)));
  }
  // None for a list or a tuple.
  Value key(size_t index) const {
    const cudashare_value* key;
    detail::call<const cudashare_value*>(cudashare_item, raw(), index, &key);
    return key ? clone(key) : Value();
  }

 private:
  static Value make_bytes(int kind, const std::string& bytes) {
    return make(cudashare_make_bytes, kind, bytes.data(), bytes.size());
  }
  static std::vector<const cudashare_value*> raws(const std::vector<Value>& values) {
    std::vector<const cudashare_value*> raws;
    for (const auto& value : values) raws.push_back(value.raw());
    return raws;
  }
  static Value tree(int kind, const std::vector<Value>& keys, const std::vector<Value>& items) {
    return make(cudashare_make_tree, kind, raws(keys).data(), raws(items).data(), items.size());
  }

  std::shared_ptr<cudashare_value> raw_;
};

}  // namespace cudashare
