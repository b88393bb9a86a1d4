// What a driver may lack. CUDASIM_LACKS lists the names of those that this process's does.
#pragma once

#include <string>

#include "call.h"

namespace sim {

inline bool has(const char* capability) {
  const char* lacks = std::getenv("CUDASIM_LACKS");
  if (!lacks) return true;
  return ("," + std::string(lacks) + ",").find("," + std::string(capability) + ",") ==
         std::string::npos;
}

// What the device's attribute says, which some drivers get wrong.
inline bool claims(const char* capability) {
  return has(capability) || setting("CUDASIM_CLAIMS_ALL", 0);
}

inline void need(const char* capability) { require(has(capability), kNotSupported); }

}  // namespace sim
