/* These are float32 matrix products for AVX2 and AVX-512. On some shapes of training, oneDNN's take up to
 * twice as long: a small batch, or a weight's gradient. docs/performance.md has the figures. */
#pragma once

#include "kernels/matmul.h"

typedef enum lk_gemm_set { LK_GEMM_UNUSABLE, LK_GEMM_AVX2, LK_GEMM_AVX512 } lk_gemm_set;
lk_gemm_set lk_gemm_best_set(void);

/* Computes one product of a batch, with the rows of c `c_leading` apart. Any number of threads gives the same
 * bits. It returns false if a thread could not get its scratch memory. */
bool lk_gemm(const lk_matmul_arguments *product, int64_t c_leading);
