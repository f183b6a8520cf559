/* These ops read and write at positions that a tensor holds. Those positions count from 0. */
#pragma once

#include "tensor/tensor.h"

LK_BEGIN_C

lk_status lk_gather(lk_tensor *x, int64_t dim, lk_tensor *index, lk_tensor **out);
lk_status lk_index_select(lk_tensor *x, int64_t dim, lk_tensor *index, lk_tensor **out);

/* These reverse gather, and write into a copy of x. `source` is a number, or at least as large as `index`.
 * Where a position is repeated, any of its values may win in lk_scatter. */
lk_status lk_scatter(lk_tensor *x, int64_t dim, lk_tensor *index, lk_operand source, lk_tensor **out);
lk_status lk_scatter_add(lk_tensor *x, int64_t dim, lk_tensor *index, lk_operand source, lk_tensor **out);

/* Gives x[index] along `dim`. Integers may have any shape and may be negative. A bool mask covers as many
 * dimensions as it has, and makes the host wait for it. */
lk_status lk_index(lk_tensor *x, int64_t dim, lk_tensor *index, lk_tensor **out);
/* Sets x[index] = value. Where a position is repeated, any of its values may win. */
lk_status lk_index_assign(lk_tensor *x, int64_t dim, lk_tensor *index, lk_operand value);

/* Adds `values` into zeros of `shape`, at the positions along `dim` that `index` holds: the backward of
 * gather. */
lk_status lk_scatter_into_zeros(const lk_shape *shape, int dim, lk_tensor *index, lk_tensor *values,
                                lk_tensor **out);

LK_END_C
