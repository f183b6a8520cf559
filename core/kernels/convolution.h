#pragma once

#include "kernels/window.h"

/* The three tensors are dense, and no size is 0:
 *   input    [batch, groups * inputs, rows.input, columns.input]
 *   weight   [groups * outputs, inputs, rows.taps, columns.taps]
 *   output   [batch, groups * outputs, rows.output, columns.output] */
typedef struct lk_convolution {
  int64_t batch, groups, inputs, outputs;
  lk_axis rows, columns;
} lk_convolution;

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

LK_SHARED lk_shape lk_convolution_shape(const lk_convolution *c, lk_convolution_role role) {
  lk_shape shapes[LK_CONVOLUTION_ROLES] = {
      {4, {c->batch, c->groups * c->inputs, c->rows.input, c->columns.input}},
      {4, {c->groups * c->outputs, c->inputs, c->rows.taps, c->columns.taps}},
      {4, {c->batch, c->groups * c->outputs, c->rows.output, c->columns.output}}};
  return shapes[role];
}
