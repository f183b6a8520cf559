/* These ops overwrite the part of a tensor that a mask, or a diagonal, marks out. */
#pragma once

#include "tensor/tensor.h"

LK_BEGIN_C

/* `value` is a number or a scalar, and takes the dtype of x. */
lk_status lk_masked_fill(lk_tensor *x, lk_tensor *mask, lk_operand value, lk_tensor **out);

typedef enum lk_triangle { LK_LOWER, LK_UPPER } lk_triangle;
/* Zeroes the rest of each matrix. `diagonal` is the last one kept, counted to the right of the main one. */
lk_status lk_keep_triangle(lk_triangle which, lk_tensor *x, int64_t diagonal, lk_tensor **out);

LK_END_C
