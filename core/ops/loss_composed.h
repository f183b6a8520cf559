/* A composed loss computes its items in a wide dtype, and ends in one lk_mean of them, which DDP can weigh.
 */
#pragma once

#include "ops/layer_steps.h"
#include "ops/loss_reduction.h"

/* [n, 1] against [n] would broadcast to every pair, and train without complaint on the wrong loss. */
static inline lk_status lk_loss_check_pair(const char *name, const lk_tensor *input, const lk_tensor *other) {
  const lk_shape *a = &input->layout.shape, *b = &other->layout.shape;
  LK_REQUIRE(lk_shape_expands_to(a, b) || lk_shape_expands_to(b, a),
             "the input has shape %s and %s has shape %s; one must expand to the other", LK_SHAPE_TEXT(a),
             name, LK_SHAPE_TEXT(b));
  return LK_OK;
}

/* Reduces the items, and rounds the result to the dtype of the first `count` arguments, which are tensors. */
static inline lk_status lk_loss_finish(lk_tensor *items, const char *reduction, const lk_value *in, int count,
                                       lk_results *out) {
  lk_operand operands[3];
  for (int i = 0; i < count; i++) operands[i] = in[i].operand;
  lk_dtype dtype = lk_operands_dtype(operands, count);
  lk_loss_reduction parsed;
  LK_AUTO lk_tensor *loss = NULL;
  LK_TRY(lk_loss_reduction_parse(reduction, &parsed));
  LK_TRY(lk_loss_reduce(items, parsed, &loss));
  return lk_to_dtype(loss, lk_dtype_is_floating(dtype) ? dtype : LK_FLOAT32, &out->tensor);
}
