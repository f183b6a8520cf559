#pragma once

#include <stdbool.h>
#include <stdint.h>

/* Element (i, j) is at i * leading + j, or at j * leading + i if transposed. Strides count elements, and
 * `leading` is never less than the length that it steps over. */
typedef struct lk_matrix {
  const void *data;
  int64_t leading, batch_stride; /* a batch stride may be 0 */
  bool transposed;
} lk_matrix;

/* Kernel "matmul" sets c[m, n] = a[m, k] b[k, n] for each item of a batch. No size is 0. */
typedef struct lk_matmul_arguments {
  int64_t batch, m, n, k;
  lk_matrix a, b;
  void *c;          /* dense */
  const void *bias; /* NULL, or a dense [n] added to each row */
  bool accumulate;  /* adds to c; never with a bias */
} lk_matmul_arguments;
