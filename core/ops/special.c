/* These element-wise ops are used too seldom to earn kernels, so they are made of other ops. */
#include "kernels/formulas/special.h"
#include "autograd/autograd.h"
#include "ops/arithmetic.h"
#include "ops/elementwise.h"
#include "ops/reduce.h"
#include "ops/widen.h"

#define UNARY "tensor a -> tensor"
#define BINARY "tensor a, operand b -> tensor"

static lk_dtype promoted(const lk_value *in) {
  return lk_operands_dtype((lk_operand[]){in[0].operand, in[1].operand}, 2);
}

/* Converts the first two arguments, where they are tensors. `held` owns what `out` borrows. */
static lk_status convert_both(const lk_value *in, lk_dtype dtype, lk_tensor_list *held, lk_operand out[2]) {
  LK_TRY(lk_tensor_list_new(2, held));
  for (int i = 0; i < 2; i++) {
    if (in[i].tensor) LK_TRY(lk_cast(in[i].tensor, dtype, &held->items[i]));
    out[i] = (lk_operand){held->items[i], in[i].operand.number};
  }
  return LK_OK;
}

LK_OP(exp2, UNARY, "2 to the power a.") { return LK_APPLY(pow, &out->tensor, LK_REAL(2), in[0].operand); }

LK_OP(deg2rad, UNARY, "Degrees as radians.") {
  return LK_APPLY(mul, &out->tensor, in[0].operand, LK_REAL(LK_PI / 180));
}

LK_OP(rad2deg, UNARY, "Radians as degrees.") {
  return LK_APPLY(mul, &out->tensor, in[0].operand, LK_REAL(180 / LK_PI));
}

LK_OP(frac, UNARY, "What trunc takes away.") {
  LK_TRY(lk_tensor_check_floating(in[0].tensor));
  return LK_APPLY(truncated_remainder, &out->tensor, in[0].operand, LK_INTEGER(1));
}

LK_OP(logit, "tensor a, number? eps -> tensor",
      "The inverse of sigmoid. With eps, a is first kept from eps to 1 - eps.") {
  LK_AUTO lk_tensor *p = NULL;
  LK_AUTO lk_tensor *odds = NULL;
  LK_REQUIRE(!in[1].given || in[1].number <= 0.5, "eps must be at most 0.5, got %g", in[1].number);
  LK_TRY(lk_widen(in[0].tensor, &p));
  if (in[1].given) LK_TRY(lk_clamp(p, &LK_REAL(in[1].number), &LK_REAL(1 - in[1].number), &p));
  LK_TRY(LK_APPLY(sub, &odds, LK_INTEGER(1), LK_TENSOR(p)));
  LK_TRY(LK_APPLY(div, &odds, LK_TENSOR(p), LK_TENSOR(odds)));
  LK_TRY(LK_APPLY(log, &odds, LK_TENSOR(odds)));
  return lk_round_for(in[0].tensor->dtype, odds, &out->tensor);
}

LK_OP(sinc, UNARY, "sin(pi a) / (pi a), or 1 where a is 0.") {
  LK_AUTO lk_tensor *angle = NULL;
  LK_AUTO lk_tensor *is_zero = NULL;
  LK_AUTO lk_tensor *near_zero = NULL;
  LK_AUTO lk_tensor *y = NULL;
  LK_TRY(lk_widen(in[0].tensor, &angle));
  LK_TRY(LK_APPLY(logical_not, &is_zero, LK_TENSOR(angle)));
  /* This cosine has the same value, and the same first two derivatives, at 0. */
  LK_TRY(LK_APPLY(mul, &near_zero, LK_TENSOR(angle), LK_REAL(LK_PI / sqrt(3))));
  LK_TRY(LK_APPLY(cos, &near_zero, LK_TENSOR(near_zero)));
  LK_TRY(lk_where(is_zero, LK_INTEGER(1), LK_TENSOR(angle), &angle));
  LK_TRY(LK_APPLY(mul, &angle, LK_TENSOR(angle), LK_REAL(LK_PI)));
  LK_TRY(LK_APPLY(sin, &y, LK_TENSOR(angle)));
  LK_TRY(LK_APPLY(div, &y, LK_TENSOR(y), LK_TENSOR(angle)));
  LK_TRY(lk_where(is_zero, LK_TENSOR(near_zero), LK_TENSOR(y), &y));
  return lk_round_for(in[0].tensor->dtype, y, &out->tensor);
}

LK_OP(polygamma, "integer n, tensor a -> tensor", "The nth derivative of digamma.") {
  LK_REQUIRE(in[0].integer >= 0 && in[0].integer <= 170, "n must be from 0 to 170, got %lld",
             (long long)in[0].integer);
  if (in[0].integer == 0) return LK_APPLY(digamma, &out->tensor, in[1].operand);
  return LK_APPLY(digamma_derivative, &out->tensor, in[1].operand, LK_INTEGER(in[0].integer));
}

LK_OP(signbit, UNARY, "Where a has a minus sign, as -0.0 does.") {
  LK_NO_GRAD();
  LK_TRY(LK_APPLY(copysign, &out->tensor, LK_INTEGER(1), in[0].operand));
  return LK_APPLY(lt, &out->tensor, LK_TENSOR(out->tensor), LK_INTEGER(0));
}

LK_OP(isposinf, UNARY, "Where a is math.huge.") {
  return LK_APPLY(eq, &out->tensor, in[0].operand, LK_REAL(INFINITY));
}

LK_OP(isneginf, UNARY, "Where a is -math.huge.") {
  return LK_APPLY(eq, &out->tensor, in[0].operand, LK_REAL(-INFINITY));
}

static lk_status check_divisor(const lk_value *in) {
  if (lk_dtype_is_floating(promoted(in))) return LK_OK;
  bool nonzero = in[1].operand.number.as.integer != 0;
  if (in[1].tensor) LK_TRY(lk_all_true(in[1].tensor, &nonzero));
  LK_REQUIRE(nonzero, "integer division by zero");
  return LK_OK;
}

#define FMOD_HELP "What a division that rounds toward zero leaves, with the sign of a."

LK_OP(fmod, BINARY, FMOD_HELP) {
  LK_TRY(check_divisor(in));
  return LK_APPLY(truncated_remainder, &out->tensor, in[0].operand, in[1].operand);
}

LK_OP(fmod_, BINARY, FMOD_HELP) {
  LK_TRY(check_divisor(in));
  LK_TRY(
      lk_elementwise_in_place(lk_formula_truncated_remainder, (lk_operand[]){in[0].operand, in[1].operand}));
  return lk_tensor_share(in[0].tensor, &out->tensor);
}

static lk_status prefer_number(lk_formula choice, const lk_value *in, lk_tensor **out) {
  LK_AUTO lk_tensor *is_nan = NULL;
  LK_TRY(lk_elementwise(choice, (lk_operand[]){in[0].operand, in[1].operand}, out));
  for (int i = 0; i < 2; i++) {
    LK_TRY(LK_APPLY(isnan, &is_nan, in[i].operand));
    LK_TRY(lk_where(is_nan, in[1 - i].operand, LK_TENSOR(*out), out));
  }
  return LK_OK;
}

LK_OP(fmax, BINARY, "The greater of a and b. NaN loses.") {
  return prefer_number(lk_formula_maximum, in, &out->tensor);
}

LK_OP(fmin, BINARY, "The lesser of a and b. NaN loses.") {
  return prefer_number(lk_formula_minimum, in, &out->tensor);
}

LK_OP(heaviside, "tensor a, tensor values -> tensor",
      "0 where a is negative, 1 where it is positive, and values where it is 0.") {
  LK_NO_GRAD();
  LK_AUTO lk_tensor *is_zero = NULL;
  LK_AUTO lk_tensor *step = NULL;
  LK_TRY(LK_APPLY(logical_not, &is_zero, in[0].operand));
  LK_TRY(LK_APPLY(gt, &step, in[0].operand, LK_INTEGER(0)));
  LK_TRY(lk_cast(step, in[0].tensor->dtype, &step));
  return lk_where(is_zero, in[1].operand, LK_TENSOR(step), &out->tensor);
}

LK_OP(float_power, "operand a, operand b -> tensor", "pow, computed in float64.") {
  LK_REQUIRE(in[0].tensor || in[1].tensor, "a or b must be a tensor");
  LK_AUTO_LIST lk_tensor_list held = {0};
  lk_operand wide[2];
  LK_TRY(convert_both(in, LK_FLOAT64, &held, wide));
  return lk_elementwise(lk_formula_pow, wide, &out->tensor);
}

LK_OP(ldexp, "tensor a, tensor b -> tensor", "a times 2 to the power b.") {
  LK_AUTO_LIST lk_tensor_list held = {0};
  lk_operand wide[2];
  LK_TRY(convert_both(in, LK_FLOAT64, &held, wide)); /* the power alone may be out of a narrower range */
  LK_TRY(LK_APPLY(pow, &out->tensor, LK_REAL(2), wide[1]));
  LK_TRY(LK_APPLY(mul, &out->tensor, wide[0], LK_TENSOR(out->tensor)));
  return lk_round_for(promoted(in), out->tensor, &out->tensor);
}
