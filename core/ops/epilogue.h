/* These functions use the kernel "fused_matmul" (kernels/matmul.h) where a device has it, and otherwise do
 * the same work in separate steps. A product's node has the inputs x, a weight and a bias, in that order. */
#pragma once

#include "ops/multiply.h"

LK_BEGIN_C

/* Returns whether a matrix can be a factor of that kernel. */
bool lk_is_fusable(const lk_tensor *matrix);

/* Gives `before` = x times the transpose of weight, plus a bias that may be NULL, and `after` = its GELU. */
lk_status lk_multiply_then_gelu(lk_tensor *x, lk_tensor *weight, lk_tensor *bias, lk_tensor **before,
                                lk_tensor **after);
/* Gives the gradient of `before`, from that of a linear layer whose input was its GELU. */
lk_status lk_multiply_by_gelu_slope(lk_tensor *grad, lk_tensor *weight, lk_tensor *before, lk_tensor **out);

/* Call this for a product's new node. Where the kernel can, it has the node give float32 gradients straight
 * to the weight and the bias that autocast rounded. */
void lk_widen_weight_gradients(lk_node *node, const lk_tensor *x, const lk_tensor *weight);
/* Sets whichever gradients are wanted of the weight, which is the product of a and b, and of the bias, which
 * is the sum of the rows of a's tensor. */
lk_status lk_weight_gradients(lk_node *node, lk_factor a, lk_factor b, lk_tensor **into);

LK_END_C
