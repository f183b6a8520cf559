/* These losses compare each element of the input with one of the target. */
#include "ops/elementwise.h"
#include "ops/loss.h"
#include "ops/loss_reduction.h"
#include "ops/reduce.h"
#include "tensor/layout.h"

static lk_status check_binary(const lk_tensor *input, const lk_tensor *target) {
  LK_TRY(lk_tensor_check_floating(input));
  LK_REQUIRE(lk_shape_equal(&input->layout.shape, &target->layout.shape),
             "the input has shape %s, so the target must too, but it has shape %s",
             LK_SHAPE_TEXT(&input->layout.shape), LK_SHAPE_TEXT(&target->layout.shape));
  return LK_OK;
}

static lk_status check_weight(const char *name, const lk_tensor *weight, const lk_tensor *input) {
  LK_REQUIRE(!weight || lk_shape_expands_to(&weight->layout.shape, &input->layout.shape),
             "%s has shape %s, which does not expand to the input's %s", name,
             LK_SHAPE_TEXT(&weight->layout.shape), LK_SHAPE_TEXT(&input->layout.shape));
  return LK_OK;
}

static lk_status check_probabilities(const char *name, lk_tensor *x, const char *advice) {
  double least = 0, greatest = 0;
  if (x->numel == 0) return LK_OK;
  LK_TRY(lk_read_extreme(LK_MINIMUM, x, &least));
  LK_TRY(lk_read_extreme(LK_MAXIMUM, x, &greatest));
  LK_REQUIRE(least >= 0 && greatest <= 1, "the %s must be between 0 and 1, got %g%s", name,
             least >= 0 ? greatest : least, advice);
  return LK_OK;
}

static lk_status weigh_and_reduce(lk_tensor *losses, lk_tensor *weight, lk_loss_reduction reduction,
                                  lk_tensor **out) {
  LK_AUTO lk_tensor *weighted = lk_tensor_retain(losses);
  LK_TRY(check_weight("weight", weight, losses));
  if (weight) LK_TRY(LK_APPLY(mul, &weighted, LK_TENSOR(losses), LK_TENSOR(weight)));
  return lk_loss_reduce(weighted, reduction, out);
}

lk_status lk_binary_cross_entropy(lk_tensor *input, lk_tensor *target, lk_tensor *weight,
                                  lk_loss_reduction reduction, lk_tensor **out) {
  LK_AUTO lk_tensor *losses = NULL;
  LK_TRY(check_binary(input, target));
  LK_TRY(check_probabilities("input", input, "; for logits, use binary_cross_entropy_with_logits"));
  LK_TRY(check_probabilities("target", target, ""));
  LK_TRY(LK_APPLY(probability_loss, &losses, LK_TENSOR(input), LK_TENSOR(target)));
  return weigh_and_reduce(losses, weight, reduction, out);
}

lk_status lk_binary_cross_entropy_with_logits(lk_tensor *input, lk_tensor *target, lk_tensor *weight,
                                              lk_tensor *positive_weight, lk_loss_reduction reduction,
                                              lk_tensor **out) {
  LK_AUTO lk_tensor *losses = NULL;
  LK_TRY(check_binary(input, target));
  LK_TRY(check_weight("pos_weight", positive_weight, input));
  LK_TRY(LK_APPLY(logit_loss, &losses, LK_TENSOR(input), LK_TENSOR(target),
                  positive_weight ? LK_TENSOR(positive_weight) : LK_INTEGER(1)));
  return weigh_and_reduce(losses, weight, reduction, out);
}

static lk_status compare(lk_formula distance, const lk_operand *operands, lk_loss_reduction reduction,
                         lk_tensor **out) {
  const lk_shape *a = &operands[0].tensor->layout.shape, *b = &operands[1].tensor->layout.shape;
  /* [n, 1] against [n] would broadcast to every pair, and train without complaint on the wrong loss. */
  LK_REQUIRE(lk_shape_expands_to(a, b) || lk_shape_expands_to(b, a),
             "the input has shape %s and the target has shape %s; one must expand to the other",
             LK_SHAPE_TEXT(a), LK_SHAPE_TEXT(b));
  LK_AUTO lk_tensor *errors = NULL;
  LK_TRY(lk_elementwise(distance, operands, &errors));
  return lk_loss_reduce(errors, reduction, out);
}

lk_status lk_mse_loss(lk_tensor *input, lk_tensor *target, lk_loss_reduction reduction, lk_tensor **out) {
  return compare(lk_formula_squared_error, (lk_operand[]){LK_TENSOR(input), LK_TENSOR(target)}, reduction,
                 out);
}

lk_status lk_smooth_l1_loss(lk_tensor *input, lk_tensor *target, double beta, lk_loss_reduction reduction,
                            lk_tensor **out) {
  LK_REQUIRE(beta >= 0, "beta must not be negative, got %g", beta);
  return compare(lk_formula_absolute_error,
                 (lk_operand[]){LK_TENSOR(input), LK_TENSOR(target), LK_REAL(beta)}, reduction, out);
}

LK_FUNCTIONAL_OP(mse_loss, "tensor input, tensor target, *, string reduction = mean -> tensor",
                 "The squared error.") {
  lk_loss_reduction reduction;
  LK_TRY(lk_loss_reduction_parse(in[2].string, &reduction));
  return lk_mse_loss(in[0].tensor, in[1].tensor, reduction, &out->tensor);
}

LK_FUNCTIONAL_OP(l1_loss, "tensor input, tensor target, *, string reduction = mean -> tensor",
                 "The absolute error.") {
  lk_loss_reduction reduction;
  LK_TRY(lk_loss_reduction_parse(in[2].string, &reduction));
  return lk_smooth_l1_loss(in[0].tensor, in[1].tensor, 0, reduction, &out->tensor);
}

LK_FUNCTIONAL_OP(smooth_l1_loss,
                 "tensor input, tensor target, *, string reduction = mean, number beta = 1 -> tensor",
                 "The absolute error less beta / 2, which turns into a parabola within beta of the target.") {
  lk_loss_reduction reduction;
  LK_TRY(lk_loss_reduction_parse(in[2].string, &reduction));
  return lk_smooth_l1_loss(in[0].tensor, in[1].tensor, in[3].number, reduction, &out->tensor);
}

LK_FUNCTIONAL_OP(binary_cross_entropy,
                 "tensor input, tensor target, tensor? weight, *, string reduction = mean -> tensor",
                 "The cross-entropy of probabilities against targets from 0 to 1.") {
  lk_loss_reduction reduction;
  LK_TRY(lk_loss_reduction_parse(in[3].string, &reduction));
  return lk_binary_cross_entropy(in[0].tensor, in[1].tensor, in[2].tensor, reduction, &out->tensor);
}

LK_FUNCTIONAL_OP(
    binary_cross_entropy_with_logits,
    "tensor input, tensor target, tensor? weight, *, tensor? pos_weight, string reduction = mean "
    "-> tensor",
    "binary_cross_entropy of sigmoid(input), computed stably.") {
  lk_loss_reduction reduction;
  LK_TRY(lk_loss_reduction_parse(in[4].string, &reduction));
  return lk_binary_cross_entropy_with_logits(in[0].tensor, in[1].tensor, in[2].tensor, in[3].tensor,
                                             reduction, &out->tensor);
}
