/* LOCKSTEP_SIM_DECLINE lists kinds of call that the stand-ins for cuBLASLt and cuDNN decline, so that the
 * back end must offer them in another form. */
#pragma once

#include <cstdlib>
#include <string>

namespace sim {

inline bool declines(const char *kind) {
  static const char *const text = std::getenv("LOCKSTEP_SIM_DECLINE");
  return text && ("," + std::string(text) + ",").find("," + std::string(kind) + ",") != std::string::npos;
}

} // namespace sim
