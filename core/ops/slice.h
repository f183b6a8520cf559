/* These ops give views of a part of a tensor. */
#pragma once

#include "ops/op.h"

LK_BEGIN_C

/* Gives `length` positions, `step` apart. `first` may count from the end. */
lk_status lk_slice(lk_tensor *x, int64_t dim, int64_t first, int64_t length, int64_t step, lk_tensor **out);
/* Gives one position along a dimension, and drops that dimension. */
lk_status lk_select(lk_tensor *x, int64_t dim, int64_t position, lk_tensor **out);
/* Splits into parts of the given sizes. Given one size that is not a list, it makes as many parts of that
 * size as fit, and then one of the rest. */
lk_status lk_split(lk_tensor *x, lk_sizes sizes, int64_t dim, lk_tensor_list *out);

LK_END_C
