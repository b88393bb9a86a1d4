#pragma once

#include <memory>

#include "block.h"

namespace sim {

// What a VMM handle stands for. Its handle and each of its mappings keep it alive.
struct Physical {
  std::shared_ptr<Block> block;
  int device;
  int handle_types;
  bool imported;
  bool rdma = false;
  int references = 0;  // Those that cuMemRelease has yet to drop.
};

}  // namespace sim
