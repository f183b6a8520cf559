/* Found before the back end's file of this name. */
#pragma once

#include "tensor_cores.hpp"

namespace lk {

using sim::finish_copies, sim::multiply_add, sim::start_copy;

inline void load_matrices(uint32_t (&out)[4], const uint16_t *row) { sim::load_matrices(out, row, false); }
inline void load_matrices_transposed(uint32_t (&out)[4], const uint16_t *row) {
  sim::load_matrices(out, row, true);
}
inline float quick_exp2(float x) { return exp2f(x); }

} // namespace lk
