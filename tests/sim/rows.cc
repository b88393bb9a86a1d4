// Two-dimensional copies between unified addresses, a row at a time.
#include <limits>

#include "api.h"

namespace sim {
namespace {

constexpr int kUnified = 4;

struct Side {
  std::size_t x, y;
  int memory_type;
  void* host;
  Address start;
  void* array;
  std::size_t pitch;

  bool holds(std::size_t width) const {
    return memory_type == kUnified && x + width <= pitch &&
           pitch <= static_cast<std::size_t>(std::numeric_limits<int>::max());
  }

  Address row(std::size_t number) const { return start + (y + number) * pitch + x; }
};

}  // namespace

struct Rows {
  Side from, to;
  std::size_t width, height;
};

extern "C" Status cuMemcpy2DAsync_v2(const Rows* rows, void* stream) {
  const auto& [from, to, width, height] = *rows;
  if (!from.holds(width) || !to.holds(width)) return kInvalidValue;
  for (std::size_t number = 0; number < height; ++number) {
    const Status status = cuMemcpyAsync(to.row(number), from.row(number), width, stream);
    if (status != kSuccess) return status;
  }
  return kSuccess;
}

}  // namespace sim
