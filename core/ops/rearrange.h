/* These ops copy a tensor's elements into another arrangement. They are made of other ops. */
#pragma once

#include "ops/op.h"

LK_BEGIN_C

lk_status lk_flip(lk_tensor *x, const lk_dims *dims, lk_tensor **out);
/* Repeats the whole of x. The counts belong to the last dimensions, and any extra ones add dimensions in
 * front. */
lk_status lk_tile(lk_tensor *x, const lk_shape *counts, lk_tensor **out);
/* Repeats each position along `dim` where it stands. */
lk_status lk_repeat_interleave(lk_tensor *x, int64_t count, int64_t dim, lk_tensor **out);
/* Makes a matrix with a vector on one diagonal, or gives that diagonal of a matrix. Diagonals count to the
 * right of the main one. */
lk_status lk_diag(lk_tensor *x, int64_t diagonal, lk_tensor **out);

LK_END_C
