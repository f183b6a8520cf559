/* These ops copy, convert and assign. */
#pragma once

#include "tensor/tensor.h"

LK_BEGIN_C

/* These two return `x` itself when nothing needs to change. */
lk_status lk_to(lk_tensor *x, lk_dtype dtype, lk_device *device, lk_tensor **out);
lk_status lk_contiguous(lk_tensor *x, lk_tensor **out);
/* The first makes a row-major copy. The second, like lk_to, keeps channels last (tensor/format.h). */
lk_status lk_clone(lk_tensor *x, lk_tensor **out);
lk_status lk_clone_keeping_format(lk_tensor *x, lk_tensor **out);
/* Gives a tensor on the same memory, with no history. */
lk_status lk_detach(lk_tensor *x, lk_tensor **out);
/* Assigns `source` to `target`, with broadcasting and conversion. The source may have extra leading
 * dimensions of size 1. */
lk_status lk_assign(lk_tensor *target, lk_operand source);

/* Reads a dtype's or a device's name into the matching one of the two. */
lk_status lk_destination_parse(const char *name, lk_dtype *dtype, lk_device **device);

LK_END_C
