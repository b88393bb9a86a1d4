// For src/api/tch.rs. Tch points to an at::Tensor, and the shim deals in c10::TensorImpl.
#pragma once

#include <ATen/core/Tensor.h>

#include <memory>

namespace cudashare::glue {

using at::Tensor;
using c10::TensorImpl;

inline TensorImpl* impl_of(const Tensor& tensor) { return tensor.unsafeGetTensorImpl(); }

inline std::unique_ptr<Tensor> adopt(TensorImpl* tensor) {
  using Pointer = c10::intrusive_ptr<TensorImpl, c10::UndefinedTensorImpl>;
  return std::make_unique<Tensor>(Pointer::reclaim(tensor));
}

}  // namespace cudashare::glue
