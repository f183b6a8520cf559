/* An op that is made of others takes 16-bit floats through every step in float32, and rounds them once. */
#pragma once

#include "ops/compose.h"
#include "tensor/layout.h"

LK_BEGIN_C

/* Gives x as float32, unless it is float64. */
static inline lk_status lk_widen(lk_tensor *x, lk_tensor **out) {
  return lk_cast(x, x->dtype == LK_FLOAT64 ? LK_FLOAT64 : LK_FLOAT32, out);
}

/* Rounds a result that was computed from operands of `dtype`. Integers give float32. */
static inline lk_status lk_round_for(lk_dtype dtype, lk_tensor *result, lk_tensor **out) {
  return lk_cast(result, lk_dtype_is_floating(dtype) ? dtype : LK_FLOAT32, out);
}

LK_END_C
