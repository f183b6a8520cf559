#pragma once

#include "tensor/tensor.h"

LK_BEGIN_C

/* Draws `count` positions from a vector of weights, or from each row of a matrix. It waits for the device, to
 * check the weights. */
lk_status lk_multinomial(lk_tensor *weights, int64_t count, bool replacement, lk_tensor **out);

LK_END_C
