/* Batch normalisation summarises each channel, and then maps it by factors that it finds from the summaries
 * (kernels/batch_norm.h). These are two nodes, so that ranks can gather their summaries in between, and the
 * gather's own gradient does the rest. */
#pragma once

#include "tensor/tensor.h"

LK_BEGIN_C

/* Any tensor may be NULL, but without `training` the running statistics are needed. */
typedef struct lk_batch_norm_options {
  lk_tensor *running_mean, *running_var, *weight, *bias;
  lk_tensor *batches;  /* This is an int64 scalar, which training raises by 1. */
  lk_operand momentum; /* This is a number, or a float64 scalar on the input's device. */
  double eps;
  bool training;
  /* These are what lk_channel_summary gave for `x`, and every part's summary. Without them, `x` is the whole
   * batch. */
  lk_tensor *own_summary, *summaries;
} lk_batch_norm_options;

/* lk_batch_norm begins with this. */
lk_status lk_batch_norm_check(const lk_tensor *x, const lk_batch_norm_options *options);
lk_status lk_batch_norm(lk_tensor *x, const lk_batch_norm_options *options, lk_tensor **out);

LK_END_C
