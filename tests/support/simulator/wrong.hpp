/* LOCKSTEP_SIM_WRONG makes one stand-in give wrong results, which the back end's first-use checks must
 * notice. */
#pragma once

#include "settings.hpp"

#include <cstdlib>
#include <string_view>

namespace sim {

enum class Library { none, tensor_cores, blas, epilogues, dnn };

inline bool is_wrong(Library library) {
  static const Library wrong = [] {
    const char *text = std::getenv("LOCKSTEP_SIM_WRONG");
    if (!text) return Library::none;
    if (text == std::string_view("mma")) return Library::tensor_cores;
    if (text == std::string_view("blas")) return Library::blas;
    if (text == std::string_view("epilogue")) return Library::epilogues;
    SIM_REQUIRE(text == std::string_view("dnn"),
                "LOCKSTEP_SIM_WRONG must be mma, blas, epilogue or dnn, got \"%s\"", text);
    return Library::dnn;
  }();
  return library == wrong;
}

} // namespace sim
