#pragma once

#include "kernels/window.h"

/* Pooling goes from a dense [planes, rows.input, columns.input, channels] to [planes, rows.output,
 * columns.output, channels]; no size is 0. `channels` is 1 unless they are last, and always 1 on the CPU. */
typedef struct lk_pooling {
  int64_t planes, channels;
  lk_axis rows, columns;
  bool adaptive;       /* the windows share out the input, and an axis has only its sizes and dilation 1 */
  bool counts_padding; /* in an average */
  int64_t divisor;     /* of an average, unless 0 */
} lk_pooling;

/* Kernels "max_pool" and "average_pool" write `output`. With "_backward" they write all of `input`, and both
 * are gradients. `positions` has the output's shape. It says where in the plane each maximum is: the first of
 * equals, the last NaN, or -1 for a dilated window that meets only padding. */
typedef struct lk_pooling_arguments {
  lk_pooling sizes;
  void *input, *output;
  int64_t *positions;
} lk_pooling_arguments;

/* Returns the inputs in an output's window, which are a dilation apart. */
LK_SHARED lk_window_span lk_pooling_window(const lk_pooling *p, const lk_axis *axis, int64_t output) {
  if (p->adaptive) {
    lk_window_span share = {output * axis->input / axis->output,
                            LK_CEIL_DIV((output + 1) * axis->input, axis->output)};
    return share;
  }
  lk_window_span window = {lk_axis_position(axis, output, 0),
                           LK_MIN(lk_axis_position(axis, output, axis->taps - 1) + 1, axis->input)};
  if (window.first < 0) window.first += LK_CEIL_DIV(-window.first, axis->dilation) * axis->dilation;
  return window;
}

LK_SHARED lk_window_span lk_pooling_readers(const lk_pooling *p, const lk_axis *axis, int64_t input) {
  if (!p->adaptive) return lk_axis_readers(axis, input);
  lk_window_span readers = {input * axis->output / axis->input,
                            LK_CEIL_DIV((input + 1) * axis->output, axis->input)};
  return readers;
}

/* The part of a window that lies beyond the padding never counts. */
LK_SHARED int64_t lk_pooling_count(const lk_pooling *p, const lk_axis *axis, int64_t output) {
  if (p->counts_padding)
    return LK_MIN(axis->taps, axis->input + axis->padding - lk_axis_position(axis, output, 0));
  lk_window_span window = lk_pooling_window(p, axis, output);
  return window.end - window.first;
}

LK_SHARED double lk_pooling_divisor(const lk_pooling *p, int64_t row, int64_t column) {
  if (p->divisor) return (double)p->divisor;
  return (double)(lk_pooling_count(p, &p->rows, row) * lk_pooling_count(p, &p->columns, column));
}
