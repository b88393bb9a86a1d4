// An inference service with no Python in its process: `service MODEL DEVICE`.
//
// The model receives its own input and sends its own answer, so this only calls it, until the
// client closes its channel. save_model.py makes the model, and client.py asks it.
#include <torch/csrc/jit/serialization/import.h>

#include <iostream>
#include <string>

#include "cudashare.hpp"

namespace {

// TorchScript puts its traceback before an operator's message.
bool is(const std::exception& error, const std::string& name) {
  return std::string(error.what()).find(name + ": ") != std::string::npos;
}

int serve(const std::string& path, c10::Device device) {
  cudashare::load_ops();
  const c10::InferenceMode inference;
  auto model = torch::jit::freeze(torch::jit::load(path, device));
  std::cout << "serving on " << device << std::endl;
  for (int answered = 0;;) {
    try {
      model.forward({});
      ++answered;
    } catch (const std::exception& error) {
      if (is(error, "ClosedError")) return answered;
      // No client has come yet.
      if (!is(error, "NotFoundError")) throw;
    }
  }
}

}  // namespace

int main(int count, char** arguments) try {
  if (count != 3) throw std::invalid_argument("usage: service MODEL cpu|cuda");
  const int answered = serve(arguments[1], c10::Device(arguments[2]));
  std::cout << "answered " << answered << " requests" << std::endl;
} catch (const std::exception& error) {
  std::cerr << error.what() << std::endl;
  return 1;
}
