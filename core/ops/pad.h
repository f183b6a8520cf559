#pragma once

#include "ops/op.h"

LK_BEGIN_C

typedef enum lk_pad_mode { LK_PAD_CONSTANT, LK_PAD_REFLECT, LK_PAD_REPLICATE, LK_PAD_CIRCULAR } lk_pad_mode;

/* `amounts` holds what goes before and after each dimension, starting from the last. A negative one crops.
 * Only LK_PAD_CONSTANT reads `value`. */
lk_status lk_pad(lk_tensor *x, lk_sizes amounts, lk_pad_mode mode, lk_scalar value, lk_tensor **out);

LK_END_C
