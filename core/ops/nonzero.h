/* These ops find the elements that are not zero. The size of the result depends on the values, so the host
 * waits for the device. */
#pragma once

#include "tensor/tensor.h"

LK_BEGIN_C

/* Gives a row for each such element, in row-major order, with its position along each dimension. */
lk_status lk_nonzero(lk_tensor *x, lk_tensor **out);
/* Gives the columns of that. A scalar is treated as a vector. */
lk_status lk_nonzero_by_dimension(lk_tensor *x, lk_tensor_list *out);

LK_END_C
