/* These ops do pooling and dropout on images of shape [batch, channels, height, width], where the batch may
 * be left out. */
#pragma once

#include "ops/window.h"

LK_BEGIN_C

/* `positions` receives where each maximum is in its flattened plane. */
lk_status lk_max_pool2d(lk_tensor *x, const lk_window *window, bool ceil_mode, lk_tensor **out,
                        lk_tensor **positions);
lk_status lk_adaptive_max_pool2d(lk_tensor *x, const int64_t size[2], lk_tensor **out, lk_tensor **positions);

/* The window's dilation must be 1. A `divisor` of 0 stands for the number of elements averaged. */
lk_status lk_avg_pool2d(lk_tensor *x, const lk_window *window, bool ceil_mode, bool count_include_pad,
                        int64_t divisor, lk_tensor **out);
lk_status lk_adaptive_avg_pool2d(lk_tensor *x, const int64_t size[2], lk_tensor **out);

/* Zeroes whole channels, which are along the second dimension even with no batch, as in PyTorch. */
lk_status lk_dropout2d(lk_tensor *x, double p, lk_tensor **out);

LK_END_C
