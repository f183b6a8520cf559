#pragma once

#include "kernels/window.h"

/* The three tensors are dense in one format (tensor/format.h), and no size is 0:
 *   input    [batch, groups * inputs, depth.input, rows.input, columns.input]
 *   weight   [groups * outputs, inputs, depth.taps, rows.taps, columns.taps]
 *   output   [batch, groups * outputs, depth.output, rows.output, columns.output]
 * The struct has no padding, so it can be compared as bytes. */
typedef struct lk_convolution {
  int64_t batch, groups, inputs, outputs;
  lk_axis depth, rows, columns;
  int32_t axes; /* This counts the last axes that are in use. The others are LK_UNIT_AXIS. */
  int32_t channels_last;
} lk_convolution;

#define LK_UNIT_AXIS ((lk_axis){.input = 1, .output = 1, .taps = 1, .stride = 1, .dilation = 1})

typedef enum lk_convolution_role {
  LK_CONVOLUTION_INPUT,
  LK_CONVOLUTION_WEIGHT,
  LK_CONVOLUTION_OUTPUT,
  LK_CONVOLUTION_ROLES
} lk_convolution_role;

enum { LK_CONVOLUTION_ALIGNMENT = 16 }; /* bytes; cuDNN's fast kernels assume it */

/* Kernel "convolution" writes one of the three from the other two. Writing the output is the forward pass,
 * and adds `bias` unless that is NULL. Otherwise the output and what is written are gradients. */
typedef struct lk_convolution_arguments {
  lk_convolution sizes;
  lk_convolution_role written;
  void *data[LK_CONVOLUTION_ROLES];
  const void *bias;
} lk_convolution_arguments;

/* Returns a tensor's shape with all three axes. */
LK_SHARED lk_shape lk_convolution_shape(const lk_convolution *c, lk_convolution_role role) {
  lk_shape shapes[LK_CONVOLUTION_ROLES] = {
      {5, {c->batch, c->groups * c->inputs, c->depth.input, c->rows.input, c->columns.input}},
      {5, {c->groups * c->outputs, c->inputs, c->depth.taps, c->rows.taps, c->columns.taps}},
      {5, {c->batch, c->groups * c->outputs, c->depth.output, c->rows.output, c->columns.output}}};
  return shapes[role];
}

/* Returns its shape with only the last `axes` of them. */
static inline lk_shape lk_convolution_shape_in(const lk_convolution *c, lk_convolution_role role, int axes) {
  lk_shape shape = lk_convolution_shape(c, role);
  while (shape.ndim > 2 + axes) lk_shape_remove(&shape, 2);
  return shape;
}

/* Libraries take one axis as two. */
static inline int lk_convolution_library_axes(const lk_convolution *c) { return LK_MAX(c->axes, 2); }

/* Returns the nth of the axes that a library is given. */
static inline lk_axis lk_convolution_library_axis(const lk_convolution *c, int nth) {
  lk_axis axes[] = {c->depth, c->rows, c->columns};
  return axes[3 - lk_convolution_library_axes(c) + nth];
}
