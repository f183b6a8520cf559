/* An embedding looks up rows in a table of vectors. */
#pragma once

#include "tensor/tensor.h"

LK_BEGIN_C

/* Gives the rows of `weight` that `ids` names. The row at `padding`, unless that is NULL, gets no
 * gradient. */
lk_status lk_embedding(lk_tensor *ids, lk_tensor *weight, const int64_t *padding, lk_tensor **out);

LK_END_C
