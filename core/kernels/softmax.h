#pragma once

#include <stdbool.h>
#include <stdint.h>

/* The kernels work on dense rows, of which neither size is 0.
 *   "softmax"           output = softmax(input), or its logarithm
 *   "softmax_backward"  output = the gradient of the logits, where `input` is the forward result */
typedef struct lk_softmax_arguments {
  int64_t rows, columns;
  bool logarithm;
  const void *input, *grad;
  void *output;
} lk_softmax_arguments;
