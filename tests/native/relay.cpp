// With no Python in the process: opens a token in TorchScript, adds to the tensor, shares it back.
#include <torch/jit.h>

#include <iostream>
#include <string>

#include "cudashare.hpp"

int main(int, char** arguments) {
  cudashare::load_ops();
  cudashare::load_ops();
  const auto script = torch::jit::compile(R"(
def relay(token: str) -> str:
    x = torch.ops.cudashare.open(token)
    x.copy_(x.cpu() + 1)
    return torch.ops.cudashare.share(x)
)");
  std::cout << script->run_method("relay", std::string(arguments[1])).toStringRef() << std::endl;
  std::cin.get();
}
