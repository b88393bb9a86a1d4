// `latency NAME SIDE COUNT` is src/main.rs in C++: each frame is lent and held as an at::Tensor.
#include <chrono>
#include <cstdio>
#include <string>
#include <vector>

#include "cudashare.hpp"

namespace {

int64_t now() { return std::chrono::steady_clock::now().time_since_epoch().count(); }

}  // namespace

int main(int, char** arguments) {
  const std::string name = arguments[1];
  const int side = std::stoi(arguments[2]);
  cudashare::Writer writer(name + "-" + std::to_string(side));
  cudashare::ReaderOptions options;
  options.spin = cudashare::kForever;
  cudashare::Reader reader(name + "-" + std::to_string(1 - side), options);
  writer.wait_for_readers(1, 10);

  const auto send = [&] {
    auto loan = writer.loan({128}, at::kLong);
    const auto slot = loan.tensor();
    *slot.data_ptr<int64_t>() = now();
    loan.send();
  };
  std::vector<std::pair<int64_t, int64_t>> times(std::stoul(arguments[3]));
  for (auto& [held, sent] : times) {
    if (side == 0) send();
    {
      const auto frame = reader.recv();
      const auto tensor = frame.tensor();
      held = now();
      sent = *tensor.data_ptr<int64_t>();
    }
    if (side == 1) send();
  }
  for (size_t turn = 1; turn < times.size(); ++turn) {
    const auto [held, sent] = times[turn];
    std::printf("%ld %ld\n", held - sent, (held - times[turn - 1].first) / 2);
  }
}
