#pragma once

#include <stdint.h>

typedef struct lk_dense_values {
  void *data;
  int64_t count;
} lk_dense_values;

/* Both kernels work on a list of dense tensors of the kernel's dtype, none of them empty:
 *   "square_sum"  sets the scalar to the sum of all their squares, in an order that only their sizes decide
 *   "scale_each"  multiplies them by the scalar, once that is rounded to their widened dtype */
typedef struct lk_clip_arguments {
  const lk_dense_values *tensors;
  int64_t count;
  double *scalar; /* on the device */
} lk_clip_arguments;
