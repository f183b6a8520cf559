/* These ops normalise over the last dimensions, whose sizes are `shape`. The weight and the bias may be
 * NULL. */
#pragma once

#include "tensor/tensor.h"

LK_BEGIN_C

lk_status lk_layer_norm(lk_tensor *x, const lk_shape *shape, lk_tensor *weight, lk_tensor *bias, double eps,
                        lk_tensor **out);
lk_status lk_rms_norm(lk_tensor *x, const lk_shape *shape, lk_tensor *weight, double eps, lk_tensor **out);

LK_END_C
