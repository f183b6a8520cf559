/* These ops measure the distances between vectors. */
#pragma once

#include "tensor/tensor.h"

LK_BEGIN_C

/* Computes the p-norm of a - b + eps along the last dimension, in a wide dtype. */
lk_status lk_pairwise_distance(lk_tensor *a, lk_tensor *b, double p, double eps, bool keepdim,
                               lk_tensor **out);

LK_END_C
