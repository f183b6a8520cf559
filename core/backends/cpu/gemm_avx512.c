/* A register holds a row of a panel, and a tile is up to four panels wide: 24 of the 32 registers hold sums.
 */
#include <stddef.h>

#ifdef __x86_64__

#include "backends/cpu/gemm_kernel.h"

enum { PANELS = 4 };

AVX512 static INLINE void multiply_tile(const block *at, strided a, int64_t top, int64_t left, const int rows,
                                        const int panels) {
  int64_t depth = at->depth, c_down = at->c_down, addend_down = at->addend_down;
  const float *b = at->panels + left * depth;
  float *c = at->c + top * c_down + left;
  __m512 sums[ROWS][PANELS];
  UNROLLED for (int i = 0; i < rows; i++) {
    UNROLLED for (int64_t j = 0; j < panels; j++) {
      sums[i][j] = _mm512_setzero_ps();
      __builtin_prefetch(c + i * c_down + (j + 1) * COLUMNS - 1, 1);
      if (a.across == 1 && left < depth)
        __builtin_prefetch(from(a, rows + i, left + j * COLUMNS).data, 0, 2); /* the next strip */
    }
  }
  _Pragma("GCC unroll 2") for (int64_t k = 0; k < depth; k++) {
    __m512 row[PANELS];
    UNROLLED for (int j = 0; j < panels; j++) row[j] = _mm512_load_ps(b + (j * depth + k) * COLUMNS);
    UNROLLED for (int i = 0; i < rows; i++) {
      __m512 factor = _mm512_set1_ps(*from(a, i, k).data);
      UNROLLED for (int j = 0; j < panels; j++) sums[i][j] = _mm512_fmadd_ps(factor, row[j], sums[i][j]);
    }
  }

  const float *addend = at->addend ? at->addend + top * addend_down + left : NULL;
  int64_t beyond = left + (int64_t)panels * COLUMNS - at->width;
  __mmask16 last = beyond > 0 ? UINT16_MAX >> beyond : UINT16_MAX;
  UNROLLED for (int i = 0; i < rows; i++) {
    UNROLLED for (int64_t j = 0; j < panels; j++) {
      __mmask16 inside = j == panels - 1 ? last : UINT16_MAX;
      if (addend) sums[i][j] += _mm512_maskz_loadu_ps(inside, addend + i * addend_down + j * COLUMNS);
      _mm512_mask_storeu_ps(c + i * c_down + j * COLUMNS, inside, sums[i][j]);
    }
  }
}

AVX512 static INLINE void multiply_strip(const block *at, strided a, int64_t top, const int rows) {
  int64_t left = 0;
  for (; at->width - left > (PANELS - 1L) * COLUMNS; left += (int64_t)PANELS * COLUMNS)
    multiply_tile(at, a, top, left, rows, PANELS);
  if (at->width - left > COLUMNS) {
    multiply_tile(at, a, top, left, rows, 2);
    left += 2L * COLUMNS;
  }
  if (left < at->width) multiply_tile(at, a, top, left, rows, 1);
}

LK_GEMM_KERNEL(lk_gemm_avx512, AVX512);

#endif
