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

/* An epilogue is further work that a product does before it writes its result. GELU is the form with tanh. */
typedef enum lk_epilogue {
  LK_EPILOGUE_NONE,
  LK_EPILOGUE_GELU,       /* sets side[m, n] to the product plus any bias, and c to the GELU of that */
  LK_EPILOGUE_GELU_SLOPE, /* multiplies the product by GELU's derivative at side[m, n] */
  LK_EPILOGUE_ROW_SUMS    /* also sets side[m] to the sums of the rows of a, which is transposed */
} lk_epilogue;

enum { LK_FUSED_ALIGNMENT = 16 /* bytes */ };

/* A device may have the kernel "fused_matmul" for bfloat16. It may decline any call, and has then written
 * nothing. There is one item in the batch, and every row of every array is aligned to LK_FUSED_ALIGNMENT.
 * Only LK_EPILOGUE_GELU comes with a bias, and the two with GELU neither accumulate nor are wide. */
typedef struct lk_fused_matmul_arguments {
  lk_matmul_arguments product;
  void *side; /* dense, and of the dtype of c */
  bool *accepted;
  lk_epilogue epilogue;
  bool is_wide; /* c is float32 */
} lk_fused_matmul_arguments;
