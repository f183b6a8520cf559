/* These ops sort along a dimension. Equal elements keep their order, and NaN is greater than every number. */
#pragma once

#include "tensor/tensor.h"

LK_BEGIN_C

/* Gives the positions of the first `count` elements in sorted order, or of all of them if `count` is NULL. */
lk_status lk_argsort(lk_tensor *x, int64_t dim, bool descending, const int64_t *count, lk_tensor **out);
/* Gives the sorted elements as well as their positions. */
lk_status lk_sort(lk_tensor *x, int64_t dim, bool descending, const int64_t *count, lk_tensor **values,
                  lk_tensor **positions);

LK_END_C
