/* These are the inner loops of gemm.c: a strip of a, of at most ROWS rows, times a packed block of b. Every
 * kernel adds the same products in the same order, and so gives the same bits. */
#pragma once

#include <immintrin.h>
#include <stdint.h>

#define AVX2 __attribute__((target("avx2,fma")))
#define AVX512 __attribute__((target("avx512f")))
#define INLINE __attribute__((always_inline)) inline
#define UNROLLED _Pragma("GCC unroll 8")

enum { VECTOR = 8, ROWS = 6, COLUMNS = 2 * VECTOR };

/* Element (i, j) is at data[i * down + j * across]. */
typedef struct strided {
  const float *data;
  int64_t down, across;
} strided;

static inline strided from(strided matrix, int64_t i, int64_t j) {
  matrix.data += i * matrix.down + j * matrix.across;
  return matrix;
}

typedef struct block {
  const float *panels; /* each is [depth, COLUMNS] */
  int64_t depth, width;
  float *c;
  int64_t c_down;
  const float *addend; /* NULL, or what the sums are added to: c itself, or the bias */
  int64_t addend_down;
} block;

typedef struct lk_gemm_kernel {
  void (*in_place)(const block *at, strided a, int64_t top, int rows);        /* a.across is 1 */
  void (*packed)(const block *at, const float *strip, int64_t top, int rows); /* [depth, VECTOR] */
} lk_gemm_kernel;

extern const lk_gemm_kernel lk_gemm_avx2, lk_gemm_avx512;

/* Makes a kernel of an inline multiply_strip(at, a, top, rows), in which the rows and a stride become
 * constants. */
#define LK_GEMM_KERNEL(name, TARGET)                                                               \
  TARGET static INLINE void multiply_rows(const block *at, strided a, int64_t top, int rows) {     \
    switch (rows) {                                                                                \
    case 1: multiply_strip(at, a, top, 1); break;                                                  \
    case 2: multiply_strip(at, a, top, 2); break;                                                  \
    case 3: multiply_strip(at, a, top, 3); break;                                                  \
    case 4: multiply_strip(at, a, top, 4); break;                                                  \
    case 5: multiply_strip(at, a, top, 5); break;                                                  \
    default: multiply_strip(at, a, top, ROWS);                                                     \
    }                                                                                              \
  }                                                                                                \
  TARGET static void multiply_in_place(const block *at, strided a, int64_t top, int rows) {        \
    multiply_rows(at, (strided){a.data, a.down, 1}, top, rows);                                    \
  }                                                                                                \
  TARGET static void multiply_packed(const block *at, const float *strip, int64_t top, int rows) { \
    multiply_rows(at, (strided){strip, 1, VECTOR}, top, rows);                                     \
  }                                                                                                \
  const lk_gemm_kernel name = {multiply_in_place, multiply_packed}
