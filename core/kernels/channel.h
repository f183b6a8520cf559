#pragma once

#include <stdbool.h>
#include <stdint.h>

/* These are the sizes of a dense [outer, channels, inner], and none is 0. Each `double *` below has one entry
 * for each channel. */
typedef struct lk_channel_sizes {
  int64_t outer, channels, inner;
} lk_channel_sizes;

/* Kernel "channel_sums" takes d = input - centre, and w = weights or, if that is NULL, d. It sets sums = the
 * sum of w / divisor, and products = the sum of w * d / divisor */
typedef struct lk_channel_sums_arguments {
  lk_channel_sizes sizes;
  const void *input, *weights;
  const double *centre;
  double divisor;
  double *sums, *products;
} lk_channel_sums_arguments;

/* Kernel "channel_affine" writes (input - centre) * scale + shift to `output`, which may be `input`, or adds
 * it. */
typedef struct lk_channel_affine_arguments {
  lk_channel_sizes sizes;
  const void *input;
  const double *centre, *scale, *shift;
  bool accumulate;
  void *output;
} lk_channel_affine_arguments;
