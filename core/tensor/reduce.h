/* These functions reduce over any set of dimensions, by bringing the tensor to the one form that kernels
 * see. */
#pragma once

#include "tensor/loop.h"

LK_BEGIN_C

/* Bit d stands for dimension d. */
typedef unsigned lk_dim_set;

/* Kernels "sum", "prod", "max" and "min" reduce a dense [outer, size, inner] to [outer, inner].
 * The result has at least one element. Only "sum" and "prod" see a size of 0. NaN wins in "max" and "min".
 * Each takes every dtype, and widens the elements as it reads them. */
typedef struct lk_reduce_arguments {
  int64_t outer, size, inner;
  lk_dtype dtype;
  const void *input;
  void *output;       /* "max" and "min": of that dtype; the others: of that dtype, widened */
  int64_t *positions; /* "max" and "min": where the first winner is, unless NULL */
  double divisor;     /* "sum" of floating point: divides the result */
} lk_reduce_arguments;

/* Results keep the reduced dimensions with size 1. Those of "sum" and "prod" have the input's dtype, widened.
 */
lk_status lk_tensor_reduce(lk_kernel *kernel, lk_tensor *input, lk_dim_set dims, double divisor,
                           lk_tensor **out);
/* This serves "max" and "min", whose values have the input's dtype. `positions` may be NULL; they count
 * through the reduced dimensions in row-major order. */
lk_status lk_tensor_choose(lk_kernel *kernel, lk_tensor *input, lk_dim_set dims, lk_tensor **values,
                           lk_tensor **positions);
lk_status lk_tensor_sum(lk_tensor *input, lk_dim_set dims, double divisor, lk_tensor **out);

/* Undoes a broadcast from `shape` by summing. The result may have a wider dtype. */
lk_status lk_tensor_sum_to(lk_tensor *input, const lk_shape *shape, lk_tensor **out);

LK_END_C
