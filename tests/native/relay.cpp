// With no Python in the process: loads a saved TorchScript model, and runs it on a token.
#include <torch/script.h>

#include <iostream>
#include <string>

#include "cudashare.hpp"

int main(int, char** arguments) {
  cudashare::load_ops();
  cudashare::load_ops();
  auto model = torch::jit::load(arguments[1]);
  std::cout << model.forward({std::string(arguments[2])}).toStringRef() << std::endl;
  std::cin.get();
}
