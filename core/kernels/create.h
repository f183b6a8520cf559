#pragma once

#include "tensor/dtype.h"

/* Kernel "arange" sets output[i] = start + i * step, for a count above 0. The int64 kernel is given integers;
 * the others are given reals, and compute in float64. */
typedef struct lk_arange_arguments {
  int64_t count;
  lk_scalar start, step;
  void *output;
} lk_arange_arguments;
