// Makes a torch tensor of 16 floats that were allocated in a context of the program's own.
//
// Build it with libtorch, -lcuda and -lcudashare. With --on-cpu, torch launches no kernel.
#include <ATen/ATen.h>
#include <ATen/core/dispatch/Dispatcher.h>
#include <cuda.h>

#include <array>
#include <iostream>
#include <numeric>
#include <string>

#include "cudashare.hpp"

namespace {

void check(CUresult result) {
  if (result != CUDA_SUCCESS) throw std::runtime_error("CUDA error " + std::to_string(result));
}

at::Tensor wrap(CUdeviceptr pointer, bool copy) {
  using Signature = at::Tensor(int64_t, c10::IntArrayRef, c10::ScalarType, bool);
  return c10::Dispatcher::singleton()
      .findSchemaOrThrow("cudashare::from_pointer", "")
      .typed<Signature>()
      .call(static_cast<int64_t>(pointer), {16}, at::kFloat, copy);
}

}  // namespace

int main(int count, char** arguments) {
  const bool on_cpu = count > 1 && std::string(arguments[1]) == "--on-cpu";
  const auto twice_the_sum = [&](const at::Tensor& x) {
    return ((on_cpu ? x.cpu() : x) * 2).sum().item<float>();
  };
  cudashare::load_ops();

  CUcontext context;
  check(cuInit(0));
#if CUDA_VERSION >= 13000
  check(cuCtxCreate(&context, nullptr, 0, 0));
#else
  check(cuCtxCreate(&context, 0, 0));
#endif
  std::array<float, 16> values;
  std::iota(values.begin(), values.end(), 0.0f);
  CUdeviceptr pointer;
  check(cuMemAlloc(&pointer, sizeof values));
  check(cuMemcpyHtoD(pointer, values.data(), sizeof values));
  // No stream orders two contexts, so finish this one's work before torch reads the memory.
  check(cuCtxSynchronize());

  at::Tensor view = wrap(pointer, false);
  const at::Tensor copy = wrap(pointer, true);

  // cuCtxCreate made its context current, and cudashare leaves it so. Torch would run in it and
  // fail with "incompatible driver context". The remedy is to pop it before torch computes.
  CUcontext popped;
  check(cuCtxPopCurrent(&popped));
  std::cout << "our context was still current: " << (popped == context ? "yes" : "no") << "\n";
  std::cout << "the view gives " << twice_the_sum(view) << "\n";

  view.reset();
  check(cuCtxDestroy(context));
  std::cout << "the copy outlives the context and gives " << twice_the_sum(copy) << "\n";
  try {
    wrap(pointer, false);
  } catch (const std::runtime_error& error) {
    std::cout << error.what() << "\n";
  }
}
