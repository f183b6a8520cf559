#pragma once

#include "kernels/window.h"

/* Resampling multiplies the middle dimension of a dense [outer, inputs, inner] by a band matrix, and gives
 * [outer, outputs, inner]; no size is 0. Output o is the sum of the inputs in spans[o], times the weights
 * from weights[o * taps] on. Neither end of the spans ever falls.
 *
 * Kernel "resample" writes `output`. Kernel "resample_transposed" multiplies `output` by the transposed
 * matrix, and writes all of `input`. Both add in order of position. */
typedef struct lk_resample_arguments {
  int64_t outer, inputs, outputs, inner, taps;
  const lk_window_span *spans;
  const void *weights;
  void *input, *output;
} lk_resample_arguments;
