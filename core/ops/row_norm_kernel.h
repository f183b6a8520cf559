#pragma once

#include "tensor/dtype.h"

/* Over dense rows, of which neither size is 0. With normal = (input - centre) * scale:
 *   "row_norm"           output = normal * weight + bias, and sets the statistics
 *   "row_norm_backward"  sets each gradient that is not NULL
 * The input and its gradient have the kernel's dtype. The weight, the bias and theirs have it widened. */
typedef struct lk_row_norm_arguments {
  int64_t rows, columns;
  bool centred; /* the centre is the row's mean, rather than 0 */
  double eps;
  const void *input, *weight, *bias; /* the last two may be NULL */
  double *statistics;                /* [rows, 2]: the centre and the scale */
  lk_dtype output_dtype;             /* of the next two: the kernel's, or that widened */
  void *output;
  const void *grad;
  void *grad_input, *grad_weight, *grad_bias;
} lk_row_norm_arguments;
