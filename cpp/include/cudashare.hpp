// The C++ interface. It is header-only over the C ABI, so it suits both string ABIs.
#pragma once

#include <stdexcept>

#include "cudashare.h"

namespace cudashare {

// The message starts with the error's class, such as "UnsupportedError: ".
struct Error : std::runtime_error {
  using std::runtime_error::runtime_error;
};

// Registers the cudashare:: operators. Call it before loading a model that uses them.
inline void load_ops() {
  if (cudashare_load_ops() != 0) throw Error(cudashare_last_error());
}

}  // namespace cudashare
