#pragma once

#include <stdbool.h>
#include <stdint.h>

/* A dense [outer, channels, inner], of which no size is 0. Each `double *` below has an entry a channel. */
typedef struct lk_channel_sizes {
  int64_t outer, channels, inner;
} lk_channel_sizes;

/* Kernel "channel_sums". With d = input - centre, and w = weights or, if that is NULL, d:
 *   sums = the sum of w / divisor, and products = the sum of w * d / divisor */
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
