/* These ops join tensors, whose dtypes are promoted. */
#pragma once

#include "tensor/tensor.h"

LK_BEGIN_C

lk_status lk_cat(const lk_tensor_list *parts, int64_t dim, lk_tensor **out);
lk_status lk_stack(const lk_tensor_list *parts, int64_t dim, lk_tensor **out);

LK_END_C
