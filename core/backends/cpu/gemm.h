/* float32 matrix products for AVX2, where oneDNN's take over twice as long for a weight's gradient, and more
 * than it takes to read the weight for a small batch. docs/performance.md has the figures. */
#pragma once

#include "ops/matmul_kernel.h"

/* Whether AVX2 is the best that this processor has. */
bool lk_gemm_is_usable(void);

/* One of a batch, with the rows of c `c_leading` apart. Any number of threads gives the same bits.
 * False if a thread could not get its scratch memory. */
bool lk_gemm(const lk_matmul_arguments *product, int64_t c_leading);
