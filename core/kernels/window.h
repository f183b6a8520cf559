/* This header describes a window that slides over images, as convolution and pooling kernels see it. */
#pragma once

#include "tensor/dtype.h"
#include "tensor/shape.h"

/* Along rows or columns, tap t of output o reads input o * stride - padding + t * dilation.
 * Every field is at most INT32_MAX, so a product of two fits. */
typedef struct lk_axis {
  int64_t input, output, taps, stride, padding, dilation;
} lk_axis;

/* A span runs from `first` up to, not including, `end`. */
typedef struct lk_window_span {
  int64_t first, end;
} lk_window_span;

LK_SHARED int64_t lk_axis_position(const lk_axis *axis, int64_t output, int64_t tap) {
  return output * axis->stride - axis->padding + tap * axis->dilation;
}

/* Returns the tap through which an output reads an input, or -1. */
LK_SHARED int64_t lk_axis_tap(const lk_axis *axis, int64_t output, int64_t input) {
  int64_t distance = input - lk_axis_position(axis, output, 0);
  return distance % axis->dilation ? -1 : distance / axis->dilation;
}

/* Returns the outputs whose windows lie over an input. */
LK_SHARED lk_window_span lk_axis_readers(const lk_axis *axis, int64_t input) {
  int64_t padded = input + axis->padding, earliest = padded - (axis->taps - 1) * axis->dilation;
  lk_window_span readers = {earliest > 0 ? LK_CEIL_DIV(earliest, axis->stride) : 0,
                            LK_MIN(padded / axis->stride + 1, axis->output)};
  return readers;
}
