#include "ops/arithmetic.h"

#include "autograd/in_place.h"
#include "ops/compose.h"
#include "ops/copy.h"
#include "ops/nonzero.h"
#include "ops/op.h"
#include "ops/reduce.h"

#include <math.h>
#include <string.h>

static lk_status apply(lk_formula formula, bool in_place, const lk_operand *inputs, lk_results *out) {
  if (!in_place) return lk_elementwise(formula, inputs, &out->tensor);
  LK_TRY(lk_elementwise_in_place(formula, inputs));
  return lk_tensor_share(inputs[0].tensor, &out->tensor);
}

static bool is_bool(lk_operand operand) {
  return (operand.tensor ? operand.tensor->dtype : operand.number.dtype) == LK_BOOL;
}

/* Computes a + alpha * b, or a - alpha * b. */
static lk_status add_or_sub(lk_formula formula, bool in_place, const lk_value *in, lk_results *out) {
  lk_operand inputs[] = {in[0].operand, in[1].operand, LK_NUMBER(in[2].scalar)};
  LK_REQUIRE(formula == lk_formula_add || !(is_bool(inputs[0]) || is_bool(inputs[1])),
             "bool values cannot be subtracted; use logical_not or logical_xor, or convert them with :to");
  if (!in[2].given) return apply(formula, in_place, inputs, out);
  lk_scalar *alpha = &inputs[2].number;
  lk_dtype dtype = lk_operands_dtype(inputs, 2);
  LK_REQUIRE(alpha->dtype != LK_FLOAT64 || lk_dtype_is_floating(dtype),
             "alpha must be an integer for %s tensors, got %g", lk_dtype_name(dtype), alpha->as.real);
  if (dtype == LK_BOOL) *alpha = lk_scalar_bool(alpha->as.integer != 0);
  if (formula == lk_formula_sub && alpha->dtype == LK_FLOAT64)
    alpha->as.real = -alpha->as.real;
  else if (formula == lk_formula_sub)
    *alpha = lk_scalar_integer((int64_t)(0 - (uint64_t)alpha->as.integer));
  return apply(lk_formula_add_scaled, in_place, inputs, out);
}

static lk_status divide(lk_formula formula, bool in_place, const lk_value *in, lk_results *out) {
  lk_operand inputs[] = {in[0].operand, in[1].operand};
  if (!lk_dtype_is_floating(lk_operands_dtype(inputs, 2))) {
    bool nonzero = inputs[1].number.as.integer != 0;
    if (inputs[1].tensor) LK_TRY(lk_all_true(inputs[1].tensor, &nonzero));
    LK_REQUIRE(nonzero, "integer division by zero");
  }
  return apply(formula, in_place, inputs, out);
}

static lk_status divide_and_round(bool in_place, const lk_value *in, lk_results *out) {
  if (!in[2].given) return apply(lk_formula_div, in_place, (lk_operand[]){in[0].operand, in[1].operand}, out);
  bool floors = strcmp(in[2].string, "floor") == 0;
  LK_REQUIRE(floors || strcmp(in[2].string, "trunc") == 0,
             "rounding_mode must be \"floor\" or \"trunc\", got \"%s\"", in[2].string);
  return divide(floors ? lk_formula_floor_divide : lk_formula_trunc_divide, in_place, in, out);
}

static lk_status round_to_decimals(bool in_place, const lk_value *in, lk_results *out) {
  lk_tensor *x = in[0].tensor;
  int64_t decimals = in[1].integer;
  if (decimals == 0) return apply(lk_formula_round, in_place, &in[0].operand, out);
  LK_TRY(lk_tensor_check_floating(x));
  /* A negative power of ten is not exact, so the positive one divides instead. */
  lk_operand scale = LK_REAL(pow(10, fabs((double)decimals)));
  LK_AUTO lk_tensor *y = NULL;
  LK_TRY(lk_cast(x, lk_dtype_widened(x->dtype), &y));
  LK_TRY(lk_elementwise(decimals > 0 ? lk_formula_mul : lk_formula_div, (lk_operand[]){LK_TENSOR(y), scale},
                        &y));
  LK_TRY(LK_APPLY(round, &y, LK_TENSOR(y)));
  LK_TRY(lk_elementwise(decimals > 0 ? lk_formula_div : lk_formula_mul, (lk_operand[]){LK_TENSOR(y), scale},
                        &y));
  LK_TRY(lk_cast(y, x->dtype, &out->tensor));
  return in_place ? lk_write_back(x, out) : LK_OK;
}

static lk_status power(bool in_place, const lk_value *in, lk_results *out) {
  lk_operand inputs[] = {in[0].operand, in[1].operand};
  lk_formula formula = lk_formula_pow;
  if (!inputs[1].tensor) {
    double exponent = lk_scalar_to_real(inputs[1].number);
    LK_REQUIRE(exponent >= 0 || lk_dtype_is_floating(lk_operands_dtype(inputs, 2)),
               "an integer tensor cannot be raised to the negative power %g", exponent);
    bool floating = inputs[0].tensor && lk_dtype_is_floating(inputs[0].tensor->dtype);
    if (floating && exponent == 2) formula = lk_formula_square;
    if (floating && exponent == 0.5) formula = lk_formula_sqrt;
    if (floating && exponent == -0.5) formula = lk_formula_rsqrt;
  }
  return apply(formula, in_place, inputs, out);
}

static lk_status negate(bool in_place, const lk_value *in, lk_results *out) {
  LK_REQUIRE(!is_bool(in[0].operand),
             "a bool tensor cannot be negated; use logical_not, or convert it with :to");
  return apply(lk_formula_neg, in_place, &in[0].operand, out);
}

/* The square is computed as a power, so that it promotes as one. */
static lk_status square(bool in_place, const lk_value *in, lk_results *out) {
  return power(in_place, (lk_value[]){in[0], {.given = true, .operand = LK_INTEGER(2)}}, out);
}

#define UNARY_OP(name, options, help, function)                                           \
  LK_OP(name, "tensor a" options " -> tensor", help) { return function(false, in, out); } \
  LK_OP(name##_, "tensor a" options " -> tensor", help) { return function(true, in, out); }

UNARY_OP(neg, "", "The negation.", negate)
UNARY_OP(square, "", "The square.", square)
UNARY_OP(round, ", *, integer decimals = 0", "Rounds to so many decimal places, with ties to even.",
         round_to_decimals)

#define ALPHA ", *, scalar? alpha"
#define BINARY_OP(name, options, help, function, ...)                \
  LK_OP(name, "operand a, operand b" options " -> tensor", help) {   \
    return function(__VA_ARGS__ false, in, out);                     \
  }                                                                  \
  LK_OP(name##_, "tensor a, operand b" options " -> tensor", help) { \
    return function(__VA_ARGS__ true, in, out);                      \
  }

BINARY_OP(add, ALPHA, "a plus alpha times b.", add_or_sub, lk_formula_add, )
BINARY_OP(sub, ALPHA, "a minus alpha times b.", add_or_sub, lk_formula_sub, )
BINARY_OP(div, ", *, string? rounding_mode",
          "a divided by b: in floating point, or rounded by \"floor\" or \"trunc\".", divide_and_round, )
BINARY_OP(floor_divide, "", "a divided by b, rounded down.", divide, lk_formula_floor_divide, )
BINARY_OP(remainder, "", "What floor_divide leaves, with the sign of b.", divide, lk_formula_remainder, )
BINARY_OP(pow, "", "a to the power b.", power, )

lk_status lk_where(lk_tensor *condition, lk_operand a, lk_operand b, lk_tensor **out) {
  LK_REQUIRE(condition->dtype == LK_BOOL, "the condition must be a bool tensor, got %s",
             lk_dtype_name(condition->dtype));
  return LK_APPLY(where, out, LK_TENSOR(condition), a, b);
}

LK_OP(
    where, "tensor condition, operand? a, operand? b -> tensor|tensors",
    "a where the condition holds, and b elsewhere. With neither, the indices where it holds, by dimension.") {
  LK_REQUIRE(in[1].given == in[2].given, "give both a and b, or neither; %s is nil", in[1].given ? "b" : "a");
  return in[1].given ? lk_where(in[0].tensor, in[1].operand, in[2].operand, &out->tensor)
                     : lk_nonzero_by_dimension(in[0].tensor, &out->list);
}

static lk_formula bounding_formula(lk_extreme kept, lk_operand bound) {
  if (kept == LK_MAXIMUM) return bound.tensor ? lk_formula_maximum : lk_formula_clamp_min;
  return bound.tensor ? lk_formula_minimum : lk_formula_clamp_max;
}

static lk_status bound(lk_extreme kept, bool in_place, const lk_value *in, lk_results *out) {
  return apply(bounding_formula(kept, in[1].operand), in_place, (lk_operand[]){in[0].operand, in[1].operand},
               out);
}

BINARY_OP(clamp_min, "", "a, raised to at least b.", bound, LK_MAXIMUM, )
BINARY_OP(clamp_max, "", "a, lowered to at most b.", bound, LK_MINIMUM, )

lk_status lk_clamp(lk_tensor *x, const lk_operand *least, const lk_operand *most, lk_tensor **out) {
  LK_REQUIRE(least || most, "give min, max or both");
  if (least && most && least->tensor && most->tensor)
    return LK_APPLY(clamp_between, out, LK_TENSOR(x), *least, *most);
  LK_AUTO lk_tensor *y = lk_tensor_retain(x);
  if (least)
    LK_TRY(lk_elementwise(bounding_formula(LK_MAXIMUM, *least), (lk_operand[]){LK_TENSOR(y), *least}, &y));
  if (most)
    LK_TRY(lk_elementwise(bounding_formula(LK_MINIMUM, *most), (lk_operand[]){LK_TENSOR(y), *most}, &y));
  return lk_tensor_move(&y, out);
}

LK_OP(clamp, "tensor x, operand? min, operand? max -> tensor", "x, kept between min and max.") {
  return lk_clamp(in[0].tensor, in[1].given ? &in[1].operand : NULL, in[2].given ? &in[2].operand : NULL,
                  &out->tensor);
}

LK_OP(clamp_, "tensor x, operand? min, operand? max -> tensor", "x, kept between min and max.") {
  LK_REQUIRE(in[1].given || in[2].given, "give min, max or both");
  if (in[1].tensor && in[2].tensor)
    return apply(lk_formula_clamp_between, true, (lk_operand[]){in[0].operand, in[1].operand, in[2].operand},
                 out);
  lk_value most = in[2];
  LK_AUTO lk_tensor *unchanged = NULL; /* the first pass must not change what the second reads */
  if (most.tensor && most.tensor->storage == in[0].tensor->storage) {
    LK_TRY(lk_clone(most.tensor, &unchanged));
    most.tensor = unchanged;
  }
  if (in[1].given) LK_TRY(bound(LK_MAXIMUM, true, in, out));
  return most.given ? bound(LK_MINIMUM, true, (lk_value[]){in[0], most}, out) : LK_OK;
}

lk_status lk_gelu(lk_tensor *x, bool tanh_approximation, lk_tensor **out) {
  return lk_elementwise(tanh_approximation ? lk_formula_gelu_tanh : lk_formula_gelu_erf, &LK_TENSOR(x), out);
}

LK_FUNCTIONAL_OP(gelu, "tensor x, *, string approximate = none -> tensor",
                 "The Gaussian error linear unit. approximate is \"none\" or \"tanh\".") {
  bool approximate = strcmp(in[1].string, "tanh") == 0;
  LK_REQUIRE(approximate || strcmp(in[1].string, "none") == 0,
             "approximate must be \"none\" or \"tanh\", got \"%s\"", in[1].string);
  return lk_gelu(in[0].tensor, approximate, &out->tensor);
}

lk_status lk_leaky_relu(lk_tensor *x, double negative_slope, lk_tensor **out) {
  return LK_APPLY(leaky, out, LK_TENSOR(x), LK_REAL(negative_slope));
}

LK_FUNCTIONAL_OP(leaky_relu, "tensor x, number negative_slope = 0.01, bool inplace = false -> tensor",
                 "x where it is positive, and negative_slope times x elsewhere.") {
  return apply(lk_formula_leaky, in[2].flag, (lk_operand[]){in[0].operand, LK_REAL(in[1].number)}, out);
}

lk_status lk_softplus(lk_tensor *x, double beta, double threshold, lk_tensor **out) {
  return LK_APPLY(soft_ramp, out, LK_TENSOR(x), LK_REAL(beta), LK_REAL(threshold));
}

LK_FUNCTIONAL_OP(softplus, "tensor x, number beta = 1, number threshold = 20 -> tensor",
                 "log(1 + exp(beta x)) / beta, or x itself where beta x is above threshold.") {
  return lk_softplus(in[0].tensor, in[1].number, in[2].number, &out->tensor);
}

lk_status lk_silu(lk_tensor *x, lk_tensor **out) { return LK_APPLY(swish, out, LK_TENSOR(x)); }

LK_FUNCTIONAL_OP(silu, "tensor x, bool inplace = false -> tensor", "x times sigmoid(x).") {
  return apply(lk_formula_swish, in[1].flag, &in[0].operand, out);
}
