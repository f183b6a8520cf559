/* These ops multiply matrices. */
#pragma once

#include "ops/multiply.h"

LK_BEGIN_C

/* Multiplies vectors, matrices, or batches of matrices that broadcast. */
lk_status lk_matmul(lk_tensor *a, lk_tensor *b, lk_tensor **out);
/* Computes x times the transpose of weight, plus a bias that may be NULL. */
lk_status lk_linear(lk_tensor *x, lk_tensor *weight, lk_tensor *bias, lk_tensor **out);

/* These three are parts of lk_linear, for an op that computes the product in its own way. */
lk_status lk_check_linear(const lk_tensor *x, const lk_tensor *weight, const lk_tensor *bias);
lk_status lk_record_product(lk_tensor *a, lk_factor b, lk_tensor *bias, lk_tensor *result);
/* This is the differentiable backward of a node whose inputs are a, b and a bias. */
lk_status lk_product_gradients(const lk_node *node, lk_tensor *a, lk_factor b, lk_tensor *grad,
                               lk_tensor **into);

LK_END_C
