/* A memory format is an order in which a dense tensor's elements lie. The usual one is row-major. In the
 * other, channels-last, the second of four or five dimensions varies fastest, as a GPU's convolutions prefer.
 *
 * A tensor keeps channels last if a script asked for that, of it or of a tensor that it was computed from.
 * Strides alone do not decide, so the result of an op on a tensor that was merely permuted is row-major. Ops
 * that know nothing of formats see one more strided tensor, so no value depends on this. */
#pragma once

#include "tensor/layout.h"

LK_BEGIN_C

static inline bool lk_shape_has_formats(const lk_shape *shape) {
  return shape->ndim == 4 || shape->ndim == 5;
}

/* Returns whether results should have channels last. The tensor may be NULL, and need not be dense. */
static inline bool lk_tensor_keeps_channels_last(const lk_tensor *x) {
  return x && x->wants_channels_last && lk_shape_has_formats(&x->layout.shape) &&
         (lk_tensor_size(x, 1) == 1 || x->layout.stride[1] == 1);
}

/* With `channels_last`, all of these need a shape that has formats. */

lk_layout lk_layout_dense_as(const lk_shape *shape, bool channels_last);
bool lk_tensor_is_dense_as(const lk_tensor *tensor, bool channels_last);
/* These are lk_tensor_new, lk_tensor_duplicate and lk_tensor_dense for either format. */
lk_status lk_tensor_new_as(const lk_shape *shape, lk_dtype dtype, lk_device *device, bool channels_last,
                           lk_tensor **out);
lk_status lk_tensor_duplicate_as(lk_tensor *tensor, lk_dtype dtype, lk_device *device, bool channels_last,
                                 lk_tensor **out);
lk_status lk_tensor_dense_as(lk_tensor *tensor, lk_dtype dtype, bool channels_last, lk_tensor **out);
/* Replaces a tensor with a cast of it in the format that it keeps, unless it has that dtype. */
lk_status lk_tensor_cast_keeping_format(lk_tensor **tensor, lk_dtype dtype);

/* Reads one of PyTorch's names for a format of `tensor`. A NULL name stands for "preserve_format". */
lk_status lk_format_parse(const char *name, const lk_tensor *tensor, bool *channels_last);

LK_END_C
