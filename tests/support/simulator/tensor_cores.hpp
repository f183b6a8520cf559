/* mma.m16n8k16, wgmma, ldmatrix.x4 and cp.async, as the PTX manual describes them. */
#pragma once

#include <cstddef>
#include <cstdint>

namespace sim {

void multiply_add(float (&c)[4], const uint32_t (&a)[4], uint32_t b0, uint32_t b1);
void load_matrices(uint32_t (&out)[4], const uint16_t *row, bool transposed);

/* The destination is spoilt at once, and filled only by the wait. */
void start_copy(void *shared, const void *global, bool present);
void commit_copies();
void finish_copies(size_t pending);

/* Likewise, the cells are spoilt at once and filled by the wait. `b` is read at the start. */
void start_group_product(float *cells, unsigned columns, const uint32_t (&a)[4], const uint16_t *b,
                         bool transposed, bool adds);
void commit_products();
void wait_for_products(size_t pending);

} // namespace sim
