#pragma once

#include <memory>
#include <set>

#include "block.h"

namespace sim {

// A context is never freed, so that a stale handle gives an error.
struct Context {
  int device = 0;
  bool primary = false;
  int retains = 0;
  Status fault = kSuccess;           // Sticky until the context is destroyed.
  std::shared_ptr<Block> footprint;  // What it costs on its GPU. Null unless it is alive.
  std::set<const Context*> peers;    // Those whose allocations it has been given access to.

  void check() const {
    require(footprint != nullptr, kContextIsDestroyed);
    require(fault == kSuccess, fault);
  }
};

// The calling thread's context, checked.
Context& current_context();

}  // namespace sim
