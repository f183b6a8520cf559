/* mma.m16n8k16, ldmatrix.x4 and cp.async, as the PTX manual describes them. */
#pragma once

#include <cstdint>

namespace sim {

void multiply_add(float (&c)[4], const uint32_t (&a)[4], uint32_t b0, uint32_t b1);
void load_matrices(uint32_t (&out)[4], const uint16_t *row, bool transposed);

/* The destination is spoilt at once, and filled only by the wait. */
void start_copy(void *shared, const void *global, bool present);
void finish_copies();

} // namespace sim
