/* This op convolves images. Like PyTorch's, it does not flip the kernel. */
#pragma once

#include "tensor/tensor.h"

LK_BEGIN_C

/* Pairs give the rows, then the columns. */
typedef struct lk_conv2d_options {
  int64_t stride[2], padding[2], dilation[2], groups;
  bool same; /* in place of `padding`, as much as keeps the input's height and width */
} lk_conv2d_options;

/* `x` is [batch, channels, height, width], where the batch may be left out, and `weight` is
 * [out_channels, channels / groups, rows, columns]. `bias` may be NULL. */
lk_status lk_conv2d(lk_tensor *x, lk_tensor *weight, lk_tensor *bias, const lk_conv2d_options *options,
                    lk_tensor **out);

LK_END_C
