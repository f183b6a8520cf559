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

/* A point is a position along the three axes. */
typedef struct lk_point {
  int64_t z, y, x;
} lk_point;

/* A line is the elements of a tensor at one point, as a matrix over its first two dimensions. */
typedef struct lk_reference_line {
  const void *data;
  int64_t first, outer_stride, channel_stride;
} lk_reference_line;

LK_SHARED lk_reference_line lk_reference_line_at(const lk_convolution_arguments *p, lk_convolution_role role,
                                                 lk_point at) {
  lk_shape shape = lk_convolution_shape(&p->sizes, role);
  int64_t volume = shape.size[2] * shape.size[3] * shape.size[4],
          place = (at.z * shape.size[3] + at.y) * shape.size[4] + at.x;
  lk_reference_line line = {p->data[role], p->sizes.channels_last ? place * shape.size[1] : place,
                            shape.size[1] * volume, p->sizes.channels_last ? 1 : volume};
  return line;
}

#define LK_LINE(role, at) lk_reference_line_at(p, LK_CONVOLUTION_##role, at)
#define LK_AT(line, outer, channel)     \
  lk_reference_read(dtype, (line).data, \
                    (line).first + (outer) * (line).outer_stride + (channel) * (line).channel_stride)

/* Finds the point of the input that a tap of an output reads. Returns false if that is padding. */
LK_SHARED bool lk_reference_source(const lk_convolution *c, lk_point output, lk_point tap, lk_point *out) {
  out->z = lk_axis_position(&c->depth, output.z, tap.z);
  out->y = lk_axis_position(&c->rows, output.y, tap.y);
  out->x = lk_axis_position(&c->columns, output.x, tap.x);
  return (out->z | out->y | out->x) >= 0 && out->z < c->depth.input && out->y < c->rows.input &&
         out->x < c->columns.input;
}

LK_SHARED double lk_reference_output(const lk_convolution_arguments *p, lk_dtype dtype, int64_t image,
                                     int64_t filter, lk_point at) {
  const lk_convolution *c = &p->sizes;
  int64_t first_channel = filter / c->outputs * c->inputs;
  double sum = p->bias ? lk_reference_read(dtype, p->bias, filter) : 0;
  lk_point tap, source;
  for (tap.z = 0; tap.z < c->depth.taps; tap.z++) {
    for (tap.y = 0; tap.y < c->rows.taps; tap.y++) {
      for (tap.x = 0; tap.x < c->columns.taps; tap.x++) {
        if (!lk_reference_source(c, at, tap, &source)) continue;
        lk_reference_line input = LK_LINE(INPUT, source), weight = LK_LINE(WEIGHT, tap);
        for (int64_t k = 0; k < c->inputs; k++)
          sum += LK_AT(input, image, first_channel + k) * LK_AT(weight, filter, k);
      }
    }
  }
  return sum;
}

LK_SHARED double lk_reference_input_gradient(const lk_convolution_arguments *p, lk_dtype dtype, int64_t image,
                                             int64_t channel, lk_point at) {
  const lk_convolution *c = &p->sizes;
  int64_t first_filter = channel / c->inputs * c->outputs, k = channel % c->inputs;
  lk_window_span layers = lk_axis_readers(&c->depth, at.z), rows = lk_axis_readers(&c->rows, at.y),
                 columns = lk_axis_readers(&c->columns, at.x);
  double sum = 0;
  lk_point reader;
  for (reader.z = layers.first; reader.z < layers.end; reader.z++) {
    for (reader.y = rows.first; reader.y < rows.end; reader.y++) {
      for (reader.x = columns.first; reader.x < columns.end; reader.x++) {
        lk_point tap = {lk_axis_tap(&c->depth, reader.z, at.z), lk_axis_tap(&c->rows, reader.y, at.y),
                        lk_axis_tap(&c->columns, reader.x, at.x)};
        if ((tap.z | tap.y | tap.x) < 0) continue;
        lk_reference_line output = LK_LINE(OUTPUT, reader), weight = LK_LINE(WEIGHT, tap);
        for (int64_t filter = first_filter; filter < first_filter + c->outputs; filter++)
          sum += LK_AT(output, image, filter) * LK_AT(weight, filter, k);
      }
    }
  }
  return sum;
}

LK_SHARED double lk_reference_weight_gradient(const lk_convolution_arguments *p, lk_dtype dtype,
                                              int64_t filter, int64_t k, lk_point tap) {
  const lk_convolution *c = &p->sizes;
  int64_t channel = filter / c->outputs * c->inputs + k;
  double sum = 0;
  lk_point reader, source;
  for (reader.z = 0; reader.z < c->depth.output; reader.z++) {
    for (reader.y = 0; reader.y < c->rows.output; reader.y++) {
      for (reader.x = 0; reader.x < c->columns.output; reader.x++) {
        if (!lk_reference_source(c, reader, tap, &source)) continue;
        lk_reference_line output = LK_LINE(OUTPUT, reader), input = LK_LINE(INPUT, source);
        for (int64_t image = 0; image < c->batch; image++)
          sum += LK_AT(output, image, filter) * LK_AT(input, image, channel);
      }
    }
  }
  return sum;
}

#undef LK_LINE
#undef LK_AT

/* Returns the element at offset `at` in the memory that the kernel writes. */
LK_SHARED double lk_convolution_reference(const lk_convolution_arguments *p, lk_dtype dtype, int64_t at) {
  lk_shape shape = lk_convolution_shape(&p->sizes, p->written);
  int64_t channels = shape.size[1], volume = shape.size[2] * shape.size[3] * shape.size[4];
  int64_t outer = at / (channels * volume), within = at % (channels * volume);
  int64_t channel = p->sizes.channels_last ? within % channels : within / volume;
  int64_t place = p->sizes.channels_last ? within / channels : within % volume, row = place / shape.size[4];
  lk_point point = {row / shape.size[3], row % shape.size[3], place % shape.size[4]};
  switch (p->written) {
  case LK_CONVOLUTION_INPUT: return lk_reference_input_gradient(p, dtype, outer, channel, point);
  case LK_CONVOLUTION_WEIGHT: return lk_reference_weight_gradient(p, dtype, outer, channel, point);
  default: return lk_reference_output(p, dtype, outer, channel, point);
  }
}
