/* Ordering along a dimension. Equal elements keep their order, and NaN is greater than every number. */
#pragma once

#include "tensor/tensor.h"

LK_BEGIN_C

/* `values` may be NULL in both. */
lk_status lk_sort(lk_tensor *x, int64_t dim, bool descending, lk_tensor **values, lk_tensor **positions);
/* The first `count` of those. */
lk_status lk_topk(lk_tensor *x, int64_t count, int64_t dim, bool descending, lk_tensor **values,
                  lk_tensor **positions);

LK_END_C
