/* Advanced indexing reads and writes x[i, j, ...], where several of the entries are tensors.
 *
 * `indices` has an entry for each of the first dimensions of x, or NULL to keep that dimension whole.
 * Integers count from 0, or from the end when negative. A mask stands for the indices of its true elements,
 * and covers as many dimensions as it has. The indices broadcast, and their shape replaces their dimensions.
 * If a whole dimension lies between two of them, that shape comes first instead. */
#pragma once

#include "tensor/tensor.h"

LK_BEGIN_C

lk_status lk_index_by(lk_tensor *x, const lk_tensor_list *indices, lk_tensor **out);
/* Gives a copy of x, with `values` put at those positions or added to them. Where a position is repeated and
 * they are not added, any of its values may win. */
lk_status lk_index_put(lk_tensor *x, const lk_tensor_list *indices, lk_operand values, bool accumulate,
                       lk_tensor **out);

LK_END_C
