/* Softmax and cross-entropy share these two passes. */
#pragma once

#include "backends/cpu/element.h"

/* A NaN is passed over here, and shows in the sum of exponentials. */
static inline T lk_cpu_row_maximum(const T *row, int64_t count) {
  T maximum = -INFINITY;
#pragma omp simd reduction(max : maximum)
  for (int64_t i = 0; i < count; i++) maximum = row[i] > maximum ? row[i] : maximum;
  return maximum;
}

/* Returns the sum of exp(row - shift). The terms go to `terms`, unless that is NULL. */
__attribute__((always_inline)) static inline Wide lk_cpu_sum_exponentials(const T *row, int64_t count,
                                                                          T shift, T *terms) {
  enum { BLOCK = 1024 };
  T buffer[BLOCK];
  Wide sum = 0;
  for (int64_t first = 0; first < count; first += BLOCK) {
    int64_t length = LK_MIN(BLOCK, count - first);
    T *out = terms ? terms + first : buffer;
#pragma omp simd
    for (int64_t i = 0; i < length; i++) out[i] = exp(row[first + i] - shift);
    sum += lk_cpu_sum(out, length);
  }
  return sum;
}
