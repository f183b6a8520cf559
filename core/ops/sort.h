/* Ordering along a dimension. Equal elements keep their order, and NaN is greater than every number. */
#pragma once

#include "tensor/tensor.h"

LK_BEGIN_C

/* Where the elements are that come first: `count` of them or, if that is NULL, all. */
lk_status lk_argsort(lk_tensor *x, int64_t dim, bool descending, const int64_t *count, lk_tensor **out);
/* Those elements too. */
lk_status lk_sort(lk_tensor *x, int64_t dim, bool descending, const int64_t *count, lk_tensor **values,
                  lk_tensor **positions);

LK_END_C
