/* A tile is one panel wide: 12 of the 16 registers hold sums. */
#include <stddef.h>

#ifdef __x86_64__

#include "backends/cpu/gemm_kernel.h"

/* Where the core is shared, every instruction in this loop that is no load or product costs about 5%. */
AVX2 static INLINE void multiply_tile(__m256 sums[ROWS][2], const int rows, strided a, const float *panel,
                                      int64_t depth) {
  _Pragma("GCC unroll 8") for (int64_t k = 0; k < depth; k++) {
    __m256 left = _mm256_load_ps(panel + k * COLUMNS), right = _mm256_load_ps(panel + k * COLUMNS + VECTOR);
    UNROLLED for (int i = 0; i < rows; i++) {
      __m256 factor = _mm256_set1_ps(*from(a, i, k).data);
      sums[i][0] = _mm256_fmadd_ps(factor, left, sums[i][0]);
      sums[i][1] = _mm256_fmadd_ps(factor, right, sums[i][1]);
    }
  }
}

AVX2 __attribute__((noinline)) static void store_edge(float *c, __m256 left, __m256 right,
                                                      const float *addend, int64_t width) {
  float sums[COLUMNS];
  _mm256_storeu_ps(sums, left);
  _mm256_storeu_ps(sums + VECTOR, right);
  for (int64_t j = 0; j < width; j++) c[j] = addend ? sums[j] + addend[j] : sums[j];
}

AVX2 static INLINE void multiply_strip(const block *at, strided a, int64_t top, const int rows) {
  for (int64_t j = 0; j < at->width; j += COLUMNS) {
    float *c = at->c + top * at->c_down + j;
    __m256 sums[ROWS][2];
    UNROLLED for (int i = 0; i < rows; i++) {
      sums[i][0] = sums[i][1] = _mm256_setzero_ps();
      __builtin_prefetch(c + i * at->c_down + COLUMNS - 1, 1);
      if (a.across == 1 && j < at->depth)
        __builtin_prefetch(from(a, rows + i, j).data, 0, 2); /* the next strip */
    }
    multiply_tile(sums, rows, a, at->panels + j * at->depth, at->depth);

    const float *addend = at->addend ? at->addend + top * at->addend_down + j : NULL;
    int64_t c_down = at->c_down, addend_down = at->addend_down;
    if (j + COLUMNS > at->width) {
      UNROLLED for (int i = 0; i < rows; i++) store_edge(
          c + i * c_down, sums[i][0], sums[i][1], addend ? addend + i * addend_down : NULL, at->width - j);
      return;
    }
    if (addend) {
      UNROLLED for (int i = 0; i < rows; i++, addend += addend_down) {
        sums[i][0] += _mm256_loadu_ps(addend);
        sums[i][1] += _mm256_loadu_ps(addend + VECTOR);
      }
    }
    UNROLLED for (int i = 0; i < rows; i++, c += c_down) {
      _mm256_storeu_ps(c, sums[i][0]);
      _mm256_storeu_ps(c + VECTOR, sums[i][1]);
    }
  }
}

LK_GEMM_KERNEL(lk_gemm_avx2, AVX2);

#endif
