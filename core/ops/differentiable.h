/* These are the longer differentiable backwards (autograd/differentiable.h). Each is made of recorded ops,
 * and each tensor that it takes has its history. */
#pragma once

#include "autograd/differentiable.h"
#include "ops/elementwise.h"

LK_BEGIN_C

/* A formula's derivative names these operands: its inputs, its result and that result's gradient. */
enum { LK_OPERAND_A, LK_OPERAND_B, LK_OPERAND_C, LK_OPERAND_Y, LK_OPERAND_G, LK_OPERAND_COUNT };

/* Gives the gradient of one of a formula's inputs. */
lk_status lk_formula_gradient(lk_formula formula, int input, const lk_operand operands[LK_OPERAND_COUNT],
                              lk_tensor **out);

/* Gives, for each element, the product of the others along the dimensions whose bits are set. */
lk_status lk_product_of_others(lk_tensor *x, unsigned dims, lk_tensor **out);
/* Gives the gradient of cumprod. */
lk_status lk_running_product_gradient(lk_tensor *x, int dim, lk_tensor *grad, lk_tensor **out);

typedef struct lk_row_norm_call {
  lk_tensor *x, *weight; /* The weight may be NULL. */
  int ndim;              /* This is the number of last dimensions that are normalised. */
  bool centred;
  double eps;
} lk_row_norm_call;

/* Either result may be NULL. The weight's gradient has the shape of x, and the engine sums it. */
lk_status lk_row_norm_gradients(const lk_row_norm_call *call, lk_tensor *grad, lk_tensor **grad_x,
                                lk_tensor **grad_weight);

/* kernels/loss.h defines these. The classes are the last dimension. */
typedef struct lk_cross_entropy_call {
  lk_tensor *logits, *target, *weight, *divisor;
  int64_t ignore_index;
  double smoothing;
} lk_cross_entropy_call;

lk_status lk_cross_entropy_gradient(const lk_cross_entropy_call *call, lk_tensor *grad, lk_tensor **out);

LK_END_C
