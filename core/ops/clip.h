/* These are the two passes of gradient clipping, each over a whole list of tensors. Neither is recorded for
 * backward. */
#pragma once

#include "tensor/tensor.h"

LK_BEGIN_C

/* Returns whether the functions below take a list: its tensors are dense, alike in device and dtype, and
 * outside the graph. */
bool lk_clip_takes(const lk_tensor_list *tensors);
/* The result and the factor are float64 scalars on the tensors' device. */
lk_status lk_square_sum(const lk_tensor_list *tensors, lk_tensor **out);
lk_status lk_scale_each(const lk_tensor_list *tensors, lk_tensor *factor);

LK_END_C
