/* These losses compare a prediction with a distribution, or with a sample of one. */
#include "ops/loss_composed.h"
#include "ops/reduce.h"
#include "ops/view.h"

#include <math.h>
#include <string.h>

static lk_status begin(const lk_value *in, lk_tensor **input, lk_tensor **target) {
  LK_TRY(lk_loss_check_pair("the target", in[0].tensor, in[1].tensor));
  LK_TRY(lk_to_wide(in[0].tensor, input));
  return lk_to_wide(in[1].tensor, target);
}

LK_FUNCTIONAL_OP(
    kl_div, "tensor input, tensor target, *, string reduction = mean, bool log_target = false -> tensor",
    "target (log(target) - input), for log-probabilities as input. The reduction \"batchmean\" gives "
    "the mean divergence of a row.") {
  const char *reduction = in[2].string;
  bool by_rows = strcmp(reduction, "batchmean") == 0;
  lk_loss_reduction parsed;
  LK_REQUIRE(by_rows || lk_loss_reduction_parse(reduction, &parsed) == LK_OK,
             "reduction must be \"batchmean\", \"mean\", \"sum\" or \"none\", got \"%s\"", reduction);
  LK_AUTO lk_tensor *y = NULL;
  LK_AUTO lk_tensor *target = NULL;
  LK_TRY(lk_tensor_check_floating(in[0].tensor));
  LK_TRY(lk_tensor_check_floating(in[1].tensor));
  LK_TRY(begin(in, &y, &target));
  if (in[3].flag) {
    LK_TRY(LK_APPLY(sub, &y, LK_TENSOR(target), LK_TENSOR(y)));
    LK_TRY(LK_UPDATE(exp, target));
    LK_TRY(LK_UPDATE(mul, y, LK_TENSOR(target)));
  } else {
    LK_TRY(LK_UPDATE(divergence, y, LK_TENSOR(target)));
  }
  /* A mean of the rows' sums has the rows as its count, so DDP weighs it by those. */
  if (by_rows && lk_tensor_ndim(y) > 1) {
    LK_TRY(lk_flatten(y, 1, -1, &y));
    LK_TRY(lk_sum(y, &(lk_dims){1, {1}}, false, &y));
  }
  return lk_loss_finish(y, by_rows ? "mean" : reduction, in, 2, out);
}

LK_FUNCTIONAL_OP(huber_loss,
                 "tensor input, tensor target, *, string reduction = mean, number delta = 1, tensor? weight "
                 "-> tensor",
                 "Half the squared error within delta of the target, and a line of slope delta beyond.") {
  double delta = in[3].number;
  LK_REQUIRE(delta > 0 && isfinite(delta), "delta must be above 0 and finite, got %g", delta);
  LK_AUTO lk_tensor *y = NULL;
  LK_AUTO lk_tensor *target = NULL;
  LK_TRY(begin(in, &y, &target));
  LK_TRY(LK_UPDATE(absolute_error, y, LK_TENSOR(target), LK_REAL(delta)));
  if (delta != 1) LK_TRY(LK_UPDATE(mul, y, LK_REAL(delta)));
  if (in[4].given) {
    const lk_shape *shape = &in[4].tensor->layout.shape;
    LK_REQUIRE(lk_shape_equal(shape, &in[0].tensor->layout.shape),
               "weight has shape %s, but must have the input's, %s", LK_SHAPE_TEXT(shape),
               LK_SHAPE_TEXT(&in[0].tensor->layout.shape));
    LK_TRY(LK_UPDATE(mul, y, in[4].operand));
  }
  return lk_loss_finish(y, in[2].string, in, 2, out);
}

/* Stirling's approximation of log(count!), or 0 for a count of at most 1. */
static lk_status log_factorial(lk_tensor *count, lk_tensor **out) {
  LK_AUTO lk_tensor *is_large = NULL;
  LK_AUTO lk_tensor *safe = NULL;
  LK_AUTO lk_tensor *y = NULL;
  LK_AUTO lk_tensor *factor = NULL;
  LK_TRY(LK_APPLY(gt, &is_large, LK_TENSOR(count), LK_INTEGER(1)));
  LK_TRY(LK_APPLY(clamp_min, &safe, LK_TENSOR(count), LK_INTEGER(1)));
  LK_TRY(LK_APPLY(log, &y, LK_TENSOR(safe)));
  LK_TRY(LK_APPLY(add, &factor, LK_TENSOR(safe), LK_REAL(0.5)));
  LK_TRY(LK_UPDATE(mul, y, LK_TENSOR(factor)));
  LK_TRY(LK_UPDATE(sub, y, LK_TENSOR(safe)));
  LK_TRY(LK_UPDATE(add, y, LK_REAL(log(2 * M_PI) / 2)));
  return LK_APPLY(where, out, LK_TENSOR(is_large), LK_TENSOR(y), LK_INTEGER(0));
}

LK_FUNCTIONAL_OP(
    poisson_nll_loss,
    "tensor input, tensor target, bool log_input = true, bool full = false, *, number eps = 1e-8, "
    "string reduction = mean -> tensor",
    "The negative log-likelihood of counts, given Poisson rates or their logarithms.") {
  LK_AUTO lk_tensor *rate = NULL;
  LK_AUTO lk_tensor *target = NULL;
  LK_TRY(begin(in, &rate, &target));
  LK_AUTO lk_tensor *y = lk_tensor_retain(rate);
  if (in[2].flag) {
    LK_TRY(LK_UPDATE(exp, rate));
  } else {
    LK_TRY(LK_UPDATE(add, y, LK_REAL(in[4].number)));
    LK_TRY(LK_UPDATE(log, y));
  }
  LK_TRY(LK_UPDATE(mul, y, LK_TENSOR(target)));
  LK_TRY(LK_APPLY(sub, &y, LK_TENSOR(rate), LK_TENSOR(y)));
  if (in[3].flag) {
    LK_TRY(log_factorial(target, &target));
    LK_TRY(LK_UPDATE(add, y, LK_TENSOR(target)));
  }
  return lk_loss_finish(y, in[5].string, in, 2, out);
}

/* Gives variances of at least `eps` that expand to the input. Raising one leaves its gradient as it was. */
static lk_status read_variances(const lk_tensor *input, lk_tensor *given, double eps, lk_tensor **out) {
  const lk_shape *shape = &input->layout.shape;
  lk_shape rows = *shape;
  rows.ndim = LK_MAX(rows.ndim - 1, 0);
  LK_AUTO lk_tensor *variances = NULL;
  LK_AUTO lk_tensor *constant = NULL;
  LK_TRY(lk_to_wide(given, &variances));
  if (shape->ndim > 0 && lk_shape_equal(&given->layout.shape, &rows))
    LK_TRY(lk_unsqueeze(variances, -1, &variances));
  LK_REQUIRE(lk_tensor_ndim(variances) == shape->ndim && lk_shape_expands_to(&variances->layout.shape, shape),
             "var has shape %s, but needs the input's, %s, perhaps with sizes of 1 or without the last",
             LK_SHAPE_TEXT(&given->layout.shape), LK_SHAPE_TEXT(shape));
  LK_TRY(lk_detach(variances, &constant));
  double least = 0;
  if (constant->numel > 0) LK_TRY(lk_read_extreme(LK_MINIMUM, constant, &least));
  LK_REQUIRE(!(least < 0), "var must not be negative, got %g", least);
  LK_TRY(LK_UPDATE(sub, variances, LK_TENSOR(constant)));
  LK_TRY(LK_UPDATE(clamp_min, constant, LK_REAL(eps)));
  return LK_APPLY(add, out, LK_TENSOR(variances), LK_TENSOR(constant));
}

LK_FUNCTIONAL_OP(
    gaussian_nll_loss,
    "tensor input, tensor target, operand var, bool full = false, number eps = 1e-6, *, "
    "string reduction = mean -> tensor",
    "The negative log-likelihood of the target, given normal means and variances. It waits for a "
    "GPU, to check those.") {
  LK_AUTO lk_tensor *y = NULL;
  LK_AUTO lk_tensor *target = NULL;
  LK_AUTO lk_tensor *variances = NULL;
  LK_TRY(begin(in, &y, &target));
  LK_TRY(LK_UPDATE(squared_error, y, LK_TENSOR(target)));
  if (in[2].tensor) {
    LK_TRY(read_variances(in[0].tensor, in[2].tensor, in[4].number, &variances));
    LK_TRY(LK_UPDATE(div, y, LK_TENSOR(variances)));
    LK_TRY(LK_UPDATE(log, variances));
    LK_TRY(LK_UPDATE(add, y, LK_TENSOR(variances)));
  } else {
    double variance = lk_scalar_to_real(in[2].operand.number);
    LK_REQUIRE(variance >= 0, "var must not be negative, got %g", variance);
    LK_TRY(LK_UPDATE(div, y, LK_REAL(LK_MAX(variance, in[4].number))));
    LK_TRY(LK_UPDATE(add, y, LK_REAL(log(LK_MAX(variance, in[4].number)))));
  }
  if (in[3].flag) LK_TRY(LK_UPDATE(add, y, LK_REAL(log(2 * M_PI))));
  LK_TRY(LK_UPDATE(mul, y, LK_REAL(0.5)));
  return lk_loss_finish(y, in[5].string, in, 2, out);
}
