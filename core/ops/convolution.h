/* These ops convolve along one, two or three axes. Like PyTorch's, they do not flip the kernel. */
#pragma once

#include "tensor/tensor.h"

LK_BEGIN_C

enum { LK_MOST_AXES = 3 };

/* Each array has an entry for each axis, in the order of the dimensions. */
typedef struct lk_convolution_options {
  int axes;
  bool transposed;
  int64_t stride[LK_MOST_AXES], padding[LK_MOST_AXES], dilation[LK_MOST_AXES], groups;
  int64_t output_padding[LK_MOST_AXES]; /* This is added to the size of a transposed convolution's result. */
  bool same; /* In place of `padding`, this asks for as much as keeps the input's size. */
} lk_convolution_options;

/* `x` is [batch, channels, ...], where the batch may be left out. `weight` is [out_channels, channels /
 * groups,
 * ...] or, if transposed, [channels, out_channels / groups, ...]. `bias` may be NULL. */
lk_status lk_conv(lk_tensor *x, lk_tensor *weight, lk_tensor *bias, const lk_convolution_options *options,
                  lk_tensor **out);

LK_END_C
