/* These ops reduce a tensor. A NULL `dims` or `dim` means all dimensions. Integers are summed and multiplied
 * as int64. */
#pragma once

#include "ops/op.h"

LK_BEGIN_C

lk_status lk_sum(lk_tensor *x, const lk_dims *dims, bool keepdim, lk_tensor **out);
lk_status lk_mean(lk_tensor *x, const lk_dims *dims, bool keepdim, lk_tensor **out);
lk_status lk_prod(lk_tensor *x, const lk_dims *dims, bool keepdim, lk_tensor **out);
lk_status lk_any(lk_tensor *x, const lk_dims *dims, bool keepdim, lk_tensor **out);
lk_status lk_all(lk_tensor *x, const lk_dims *dims, bool keepdim, lk_tensor **out);

typedef enum lk_extreme { LK_MAXIMUM, LK_MINIMUM } lk_extreme;
/* Ties share the gradient. */
lk_status lk_extreme_value(lk_extreme which, lk_tensor *x, const lk_dims *dims, bool keepdim,
                           lk_tensor **out);
/* The first of any ties wins. `values` may be NULL, and must be if `dim` is. */
lk_status lk_extreme_position(lk_extreme which, lk_tensor *x, const int64_t *dim, bool keepdim,
                              lk_tensor **values, lk_tensor **positions);

/* These wait for the device. */
lk_status lk_read_extreme(lk_extreme which, lk_tensor *x, double *out);
lk_status lk_all_true(lk_tensor *x, bool *out);
lk_status lk_equal(lk_tensor *a, lk_tensor *b, bool *out);
lk_status lk_allclose(lk_tensor *a, lk_tensor *b, double rtol, double atol, bool equal_nan, bool *out);

LK_END_C
