/* Convolution and pooling share these checks. */
#pragma once

#include "kernels/window.h"
#include "ops/op.h"

LK_BEGIN_C

/* Pairs give the rows, then the columns. */
typedef struct lk_window {
  int64_t size[2], stride[2], padding[2], dilation[2];
} lk_window;

/* Reads one number or a pair into `pair`, which keeps its values if the argument was left out. */
lk_status lk_pair_read(const char *name, const lk_value *value, int64_t pair[2]);
/* Each must be from `least` to INT32_MAX. */
lk_status lk_size_check(const char *name, int64_t size, int64_t least);
lk_status lk_pair_check(const char *name, const int64_t pair[2], int64_t least);
lk_status lk_window_check(const lk_window *window);

/* Accepts floating-point [batch, channels, rows, columns], or the same with no batch. */
lk_status lk_images_check(const lk_tensor *x);
/* Sets the input and the output of an axis that runs along a dimension of `x`. `lines` is a word for
 * messages. */
lk_status lk_axis_slide(lk_axis *axis, const lk_tensor *x, int dim, const char *lines, bool ceil_mode);
/* Gives the two axes of a checked window over checked images. With `ceil_mode`, the last window may
 * overhang. */
lk_status lk_window_slide(const lk_window *window, const lk_tensor *x, bool ceil_mode, lk_axis axes[2]);

LK_END_C
