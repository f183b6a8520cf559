/* These ops multiply matrices. */
#pragma once

#include "tensor/tensor.h"

LK_BEGIN_C

/* Multiplies vectors, matrices, or batches of matrices that broadcast. */
lk_status lk_matmul(lk_tensor *a, lk_tensor *b, lk_tensor **out);
/* Computes x times the transpose of weight, plus a bias that may be NULL. */
lk_status lk_linear(lk_tensor *x, lk_tensor *weight, lk_tensor *bias, lk_tensor **out);

LK_END_C
