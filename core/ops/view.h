/* The result of each of these ops shares memory with its input. */
#pragma once

#include "ops/op.h"

LK_BEGIN_C

/* One size may be -1. It copies where strides cannot express the new shape. */
lk_status lk_reshape(lk_tensor *x, const lk_shape *shape, lk_tensor **out);
lk_status lk_flatten(lk_tensor *x, int64_t first, int64_t last, lk_tensor **out);
lk_status lk_unsqueeze(lk_tensor *x, int64_t dim, lk_tensor **out);
/* Drops those of `dims` that have size 1. NULL means all dimensions. */
lk_status lk_squeeze(lk_tensor *x, const lk_dims *dims, lk_tensor **out);
lk_status lk_permute(lk_tensor *x, const lk_dims *order, lk_tensor **out);
lk_status lk_transpose(lk_tensor *x, int64_t a, int64_t b, lk_tensor **out);
/* A size of -1 keeps that dimension. */
lk_status lk_expand(lk_tensor *x, const lk_shape *shape, lk_tensor **out);

LK_END_C
