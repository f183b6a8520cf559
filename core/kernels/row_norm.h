#pragma once

#include "tensor/dtype.h"

/* The kernels work on dense rows, of which neither size is 0. With normal = (input - centre) * scale:
 *   "row_norm"           output = normal * weight + bias, and sets the statistics
 *   "row_norm_backward"  sets each gradient that is not NULL
 * With an addend, forward first sets sum = input + addend, and normalises that. Backward is then given the
 * sum as its input, and sets both terms' gradients, to which it adds grad_sum unless that is NULL. The input,
 * the sum and their gradients have the kernel's dtype. The weight, the bias and theirs have it widened. */
typedef struct lk_row_norm_arguments {
  int64_t rows, columns;
  bool centred; /* the centre is the row's mean, rather than 0 */
  double eps;
  const void *input, *weight, *bias; /* the last two may be NULL */
  double *statistics;                /* [rows, 2]: the centre and the scale */
  lk_dtype
      output_dtype; /* of the next two. This and addend_dtype have a kernel, and widen as its dtype does */
  void *output;
  const void *grad;
  void *grad_input, *grad_weight, *grad_bias;
  lk_dtype addend_dtype; /* of the addend and its gradient */
  const void *addend, *grad_sum;
  void *sum, *grad_addend; /* grad_input is set wherever grad_addend is */
} lk_row_norm_arguments;
