/* This computes a convolution by its definition, one element at a time and summed in float64. Both back ends
 * use it where their library has no kernel. */
#pragma once

#include "kernels/convolution.h"
#include "tensor/convert.h"

LK_SHARED double lk_reference_read(lk_dtype dtype, const void *data, int64_t at) {
  switch (dtype) {
  case LK_FLOAT16: return lk_float16_to_float(((const uint16_t *)data)[at]);
  case LK_BFLOAT16: return lk_bfloat16_to_float(((const uint16_t *)data)[at]);
  case LK_FLOAT32: return ((const float *)data)[at];
  default: return ((const double *)data)[at];
  }
}

LK_SHARED double lk_reference_operand(const lk_convolution_arguments *p, lk_dtype dtype,
                                      lk_convolution_role role, int64_t outer, int64_t channel, int64_t row,
                                      int64_t column) {
  lk_shape shape = lk_convolution_shape(&p->sizes, role);
  int64_t at = ((outer * shape.size[1] + channel) * shape.size[2] + row) * shape.size[3] + column;
  return lk_reference_read(dtype, p->data[role], at);
}

#define LK_OPERAND(role, ...) lk_reference_operand(p, dtype, LK_CONVOLUTION_##role, __VA_ARGS__)

LK_SHARED double lk_reference_output(const lk_convolution_arguments *p, lk_dtype dtype, int64_t image,
                                     int64_t filter, int64_t row, int64_t column) {
  const lk_convolution *c = &p->sizes;
  int64_t first_channel = filter / c->outputs * c->inputs;
  double sum = p->bias ? lk_reference_read(dtype, p->bias, filter) : 0;
  for (int64_t i = 0; i < c->rows.taps; i++) {
    for (int64_t j = 0; j < c->columns.taps; j++) {
      int64_t y = lk_axis_position(&c->rows, row, i), x = lk_axis_position(&c->columns, column, j);
      if (y < 0 || y >= c->rows.input || x < 0 || x >= c->columns.input) continue;
      for (int64_t k = 0; k < c->inputs; k++)
        sum += LK_OPERAND(INPUT, image, first_channel + k, y, x) * LK_OPERAND(WEIGHT, filter, k, i, j);
    }
  }
  return sum;
}

LK_SHARED double lk_reference_input_gradient(const lk_convolution_arguments *p, lk_dtype dtype, int64_t image,
                                             int64_t channel, int64_t y, int64_t x) {
  const lk_convolution *c = &p->sizes;
  int64_t first_filter = channel / c->inputs * c->outputs, k = channel % c->inputs;
  lk_window_span rows = lk_axis_readers(&c->rows, y), columns = lk_axis_readers(&c->columns, x);
  double sum = 0;
  for (int64_t row = rows.first; row < rows.end; row++) {
    for (int64_t column = columns.first; column < columns.end; column++) {
      int64_t i = lk_axis_tap(&c->rows, row, y), j = lk_axis_tap(&c->columns, column, x);
      if (i < 0 || j < 0) continue;
      for (int64_t filter = first_filter; filter < first_filter + c->outputs; filter++)
        sum += LK_OPERAND(OUTPUT, image, filter, row, column) * LK_OPERAND(WEIGHT, filter, k, i, j);
    }
  }
  return sum;
}

LK_SHARED double lk_reference_weight_gradient(const lk_convolution_arguments *p, lk_dtype dtype,
                                              int64_t filter, int64_t k, int64_t i, int64_t j) {
  const lk_convolution *c = &p->sizes;
  int64_t channel = filter / c->outputs * c->inputs + k;
  double sum = 0;
  for (int64_t image = 0; image < c->batch; image++) {
    for (int64_t row = 0; row < c->rows.output; row++) {
      for (int64_t column = 0; column < c->columns.output; column++) {
        int64_t y = lk_axis_position(&c->rows, row, i), x = lk_axis_position(&c->columns, column, j);
        if (y < 0 || y >= c->rows.input || x < 0 || x >= c->columns.input) continue;
        sum += LK_OPERAND(OUTPUT, image, filter, row, column) * LK_OPERAND(INPUT, image, channel, y, x);
      }
    }
  }
  return sum;
}

#undef LK_OPERAND

/* Returns the element at position `at` of what the kernel writes. */
LK_SHARED double lk_convolution_reference(const lk_convolution_arguments *p, lk_dtype dtype, int64_t at) {
  lk_shape shape = lk_convolution_shape(&p->sizes, p->written);
  int64_t line = at / shape.size[3], plane = line / shape.size[2];
  int64_t outer = plane / shape.size[1], channel = plane % shape.size[1];
  int64_t row = line % shape.size[2], column = at % shape.size[3];
  switch (p->written) {
  case LK_CONVOLUTION_INPUT: return lk_reference_input_gradient(p, dtype, outer, channel, row, column);
  case LK_CONVOLUTION_WEIGHT: return lk_reference_weight_gradient(p, dtype, outer, channel, row, column);
  default: return lk_reference_output(p, dtype, outer, channel, row, column);
  }
}
