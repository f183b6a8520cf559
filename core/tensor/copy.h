/* These functions copy, cast, fill and add. None of this is recorded for backward or counted as a write. */
#pragma once

#include "tensor/loop.h"

LK_BEGIN_C

/* Kernel "copy" takes an lk_loop of one input, and is registered for the widened dtype of that input.
 * Between equal dtypes it keeps every bit. */

/* Copies, with broadcasting and casting. The two tensors may be on different devices, and may overlap. */
lk_status lk_tensor_copy(lk_tensor *to, lk_tensor *from);
lk_status lk_tensor_fill(lk_tensor *to, lk_scalar value);
/* Adds `from` to `to`. They must be on one device. */
lk_status lk_tensor_add(lk_tensor *to, lk_tensor *from);

lk_status lk_tensor_zeros(const lk_shape *shape, lk_dtype dtype, lk_device *device, lk_tensor **out);
/* Makes a contiguous copy. */
lk_status lk_tensor_duplicate(lk_tensor *tensor, lk_dtype dtype, lk_device *device, lk_tensor **out);
/* Gives the tensor itself if it is contiguous and of that dtype, and otherwise such a copy. */
lk_status lk_tensor_dense(lk_tensor *tensor, lk_dtype dtype, lk_tensor **out);
/* Replaces a tensor with a cast of it, unless it has that dtype. */
lk_status lk_tensor_cast(lk_tensor **tensor, lk_dtype dtype);
/* Gives an alias under another shape with as many elements, or a copy where strides cannot express it. */
lk_status lk_tensor_reshaped(lk_tensor *tensor, const lk_shape *shape, lk_tensor **out);
/* Gives `input` itself, or a copy if writing `output` element by element could change it before it is
 * read. */
lk_status lk_tensor_apart_from(lk_tensor *input, const lk_tensor *output, lk_tensor **out);

LK_END_C
