/* These ops look values up in sorted sequences. */
#pragma once

#include "tensor/tensor.h"

LK_BEGIN_C

/* Gives the place at which each value would keep the last dimension of `sorted` in order: before the elements
 * that equal it, or after them. `sorted` is one vector for all values, or has a row for each of their rows.
 */
lk_status lk_searchsorted(lk_tensor *sorted, lk_tensor *values, bool after_equals, lk_tensor **out);

LK_END_C
