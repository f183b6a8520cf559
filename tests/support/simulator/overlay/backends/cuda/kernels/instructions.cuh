/* Found before the back end's file of this name. */
#pragma once

#include "settings.hpp"
#include "tensor_cores.hpp"

namespace lk {

using sim::commit_copies, sim::commit_products, sim::multiply_add, sim::requested_memory, sim::start_copy;

template <int pending> void finish_copies() { sim::finish_copies(pending); }

inline bool has_warpgroups() { return sim::settings().has_warpgroups; }
inline void begin_products() {}
inline void pin(float &) {}
template <int pending> void wait_for_products() { sim::wait_for_products(pending); }
template <int columns, bool transposed>
void start_group_product(float (*c)[4], const uint32_t (&a)[4], const uint16_t *b, bool adds) {
  sim::start_group_product(*c, columns, a, b, transposed, adds);
}

inline void load_matrices(uint32_t (&out)[4], const uint16_t *row) { sim::load_matrices(out, row, false); }
inline void load_matrices_transposed(uint32_t (&out)[4], const uint16_t *row) {
  sim::load_matrices(out, row, true);
}
inline float quick_exp2(float x) { return exp2f(x); }

} // namespace lk
