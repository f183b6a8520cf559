/* These views move, split and add dimensions. They are made of the views in ops/view.h. */
#pragma once

#include "ops/op.h"

LK_BEGIN_C

/* Moves each source dimension to its destination, and leaves the others in their order. */
lk_status lk_movedim(lk_tensor *x, const lk_dims *source, const lk_dims *destination, lk_tensor **out);
/* Splits one dimension into several. One size may be -1. */
lk_status lk_unflatten(lk_tensor *x, int64_t dim, const lk_shape *sizes, lk_tensor **out);

LK_END_C
