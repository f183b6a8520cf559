/* These ops step through a tensor's memory in ways that no reshape or slice can: along a diagonal, and by
 * windows. */
#pragma once

#include "tensor/tensor.h"

LK_BEGIN_C

/* Gives a view in which a diagonal of two dimensions replaces them, as the last dimension. `offset` counts
 * along the second from the main diagonal. */
lk_status lk_diagonal(lk_tensor *x, int64_t offset, int64_t first, int64_t second, lk_tensor **out);
/* Gives the windows along `dim`, with their elements in a new last dimension. The result is a view unless the
 * windows overlap. Autograd and the in-place ops rely on no two positions of a view sharing an element in
 * that way. */
lk_status lk_unfold(lk_tensor *x, int64_t dim, int64_t size, int64_t step, lk_tensor **out);

LK_END_C
