/* A filter says which inputs an output of a resampled dimension reads, and with which weights. The rules are
 * those of PyTorch's modes of interpolate. */
#pragma once

#include "kernels/window.h"
#include "tensor/tensor.h"

LK_BEGIN_C

typedef struct lk_filter lk_filter;

typedef struct lk_resampling {
  const lk_filter *filter;
  int64_t inputs, outputs; /* each from 1 to INT32_MAX */
  double step;             /* the distance between two outputs, measured in inputs */
  bool align_corners;
} lk_resampling;

lk_status lk_filter_find(const char *name, const lk_filter **out);

/* Makes the band matrix of kernels/resample.h on the CPU: int64 spans of shape [outputs, 2], and float64
 * weights of shape [outputs, taps]. */
lk_status lk_resampling_matrix(const lk_resampling *resampling, lk_tensor **spans, lk_tensor **weights);

LK_END_C
