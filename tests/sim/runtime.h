// What the runtime's calls share. Preloading puts them ahead of libcudart.so.12 and .13 alike.
#pragma once

#include "api.h"

namespace sim {

// Keeps a failure for cudaGetLastError.
Status noted(Status status);

// The runtime retains each primary context once, for good.
Status primary_context(Context** context, int device);

// Makes a context current, if none is: the primary one of device 0.
Status bind_context();

// Runs a driver call that needs no context.
template <class Function, class... Arguments>
Status after_init(Function function, Arguments... arguments) {
  const Status status = cuInit(0);
  return noted(status ? status : function(arguments...));
}

template <class Function, class... Arguments>
Status in_context(Function function, Arguments... arguments) {
  const Status status = bind_context();
  return noted(status ? status : function(arguments...));
}

}  // namespace sim
