/* These element-wise ops check their operands, or choose between formulas. */
#pragma once

#include "ops/elementwise.h"

LK_BEGIN_C

lk_status lk_where(lk_tensor *condition, lk_operand a, lk_operand b, lk_tensor **out);
/* Either bound may be NULL. */
lk_status lk_clamp(lk_tensor *x, const lk_operand *least, const lk_operand *most, lk_tensor **out);
lk_status lk_leaky_relu(lk_tensor *x, double negative_slope, lk_tensor **out);
lk_status lk_softplus(lk_tensor *x, double beta, double threshold, lk_tensor **out);
lk_status lk_silu(lk_tensor *x, lk_tensor **out);
lk_status lk_gelu(lk_tensor *x, bool tanh_approximation, lk_tensor **out);

LK_END_C
