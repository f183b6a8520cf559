#pragma once

#include "tensor/tensor.h"

LK_BEGIN_C

/* Computes running sums along a dimension. Integers are summed as int64. */
lk_status lk_cumsum(lk_tensor *x, int64_t dim, lk_tensor **out);
/* Does the same for products. */
lk_status lk_cumprod(lk_tensor *x, int64_t dim, lk_tensor **out);

LK_END_C
