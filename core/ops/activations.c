/* These activations are a formula with settings, or a few other ops. arithmetic.c has the commonest ones. */
#include "autograd/autograd.h"
#include "ops/create.h"
#include "ops/index.h"
#include "ops/layer_steps.h"
#include "ops/random.h"
#include "ops/reduce.h"
#include "ops/slice.h"
#include "ops/softmax.h"
#include "ops/view.h"

#include <float.h>
#include <math.h>

static lk_status activate(lk_formula formula, bool in_place, const lk_operand *inputs, lk_results *out) {
  if (!in_place) return lk_elementwise(formula, inputs, &out->tensor);
  LK_TRY(lk_elementwise_in_place(formula, inputs));
  return lk_tensor_share(inputs[0].tensor, &out->tensor);
}

#define ACTIVATE(name, in_place, ...) \
  activate(lk_formula_##name, in_place, (lk_operand[]){in[0].operand __VA_OPT__(, ) __VA_ARGS__}, out)

/* A setting takes the dtype of the input, so that integers stay integers. */
static lk_status setting_for(const lk_tensor *x, double value, lk_operand *out) {
  LK_REQUIRE(x->dtype != LK_BOOL, "expected numbers, got a bool tensor");
  *out = LK_REAL(value);
  return lk_dtype_is_floating(x->dtype) ? LK_OK : lk_scalar_convert(out->number, x->dtype, &out->number);
}

LK_FUNCTIONAL_OP(elu, "tensor x, number alpha = 1, bool inplace = false -> tensor",
                 "x where it is positive, and alpha (exp(x) - 1) elsewhere.") {
  return ACTIVATE(exponential_ramp, in[2].flag, LK_REAL(in[1].number), LK_INTEGER(1));
}

LK_FUNCTIONAL_OP(celu, "tensor x, number alpha = 1, bool inplace = false -> tensor",
                 "x where it is positive, and alpha (exp(x / alpha) - 1) elsewhere.") {
  LK_REQUIRE(in[1].number != 0, "alpha must not be 0");
  return ACTIVATE(exponential_ramp, in[2].flag, LK_REAL(in[1].number), LK_REAL(1 / in[1].number));
}

LK_FUNCTIONAL_OP(selu, "tensor x, bool inplace = false -> tensor",
                 "elu, scaled so that it keeps a mean of 0 and a variance of 1.") {
  return ACTIVATE(self_normalising_ramp, in[1].flag);
}

LK_FUNCTIONAL_OP(mish, "tensor x, bool inplace = false -> tensor", "x times tanh(softplus(x)).") {
  return ACTIVATE(tanh_gated, in[1].flag);
}

LK_FUNCTIONAL_OP(logsigmoid, "tensor x -> tensor", "The logarithm of sigmoid(x), computed stably.") {
  return ACTIVATE(log_sigmoid, false);
}

LK_FUNCTIONAL_OP(softsign, "tensor x -> tensor", "x / (1 + abs(x)).") { return ACTIVATE(soft_sign, false); }

static lk_status hard_clamp(const lk_value *in, double least, double most, bool in_place, lk_results *out) {
  LK_REQUIRE(least <= most, "min_val must not be above max_val, got %g and %g", least, most);
  lk_operand bounds[2];
  LK_TRY(setting_for(in[0].tensor, least, &bounds[0]));
  LK_TRY(setting_for(in[0].tensor, most, &bounds[1]));
  return ACTIVATE(hard_clamp, in_place, bounds[0], bounds[1]);
}

LK_FUNCTIONAL_OP(hardtanh,
                 "tensor x, number min_val = -1, number max_val = 1, bool inplace = false -> tensor",
                 "x, kept between min_val and max_val.") {
  return hard_clamp(in, in[1].number, in[2].number, in[3].flag, out);
}

LK_FUNCTIONAL_OP(relu6, "tensor x, bool inplace = false -> tensor", "x, kept between 0 and 6.") {
  return hard_clamp(in, 0, 6, in[1].flag, out);
}

LK_FUNCTIONAL_OP(hardsigmoid, "tensor x, bool inplace = false -> tensor", "relu6(x + 3) / 6.") {
  return ACTIVATE(hard_sigmoid, in[1].flag);
}

LK_FUNCTIONAL_OP(hardswish, "tensor x, bool inplace = false -> tensor", "x times hardsigmoid(x).") {
  return ACTIVATE(hard_swish, in[1].flag);
}

LK_FUNCTIONAL_OP(hardshrink, "tensor x, number lambd = 0.5 -> tensor",
                 "0 where x is within lambd of 0, and x elsewhere.") {
  return ACTIVATE(shrink, false, LK_REAL(in[1].number), LK_INTEGER(0));
}

LK_FUNCTIONAL_OP(softshrink, "tensor x, number lambd = 0.5 -> tensor",
                 "x, moved toward 0 by lambd but not past it.") {
  LK_REQUIRE(in[1].number >= 0, "lambd must not be negative, got %g", in[1].number);
  return ACTIVATE(shrink, false, LK_REAL(in[1].number), LK_REAL(in[1].number));
}

LK_FUNCTIONAL_OP(tanhshrink, "tensor x -> tensor", "x - tanh(x).") {
  LK_AUTO lk_tensor *squashed = NULL;
  LK_TRY(LK_APPLY(tanh, &squashed, in[0].operand));
  return LK_APPLY(sub, &out->tensor, in[0].operand, LK_TENSOR(squashed));
}

LK_FUNCTIONAL_OP(threshold, "tensor x, number threshold, number value, bool inplace = false -> tensor",
                 "x where it is above threshold, and value elsewhere.") {
  lk_operand threshold, value;
  LK_TRY(setting_for(in[0].tensor, in[1].number, &threshold));
  LK_TRY(setting_for(in[0].tensor, in[2].number, &value));
  return ACTIVATE(cut_off, in[3].flag, threshold, value);
}

LK_FUNCTIONAL_OP(prelu, "tensor x, tensor weight -> tensor",
                 "leaky_relu with learned slopes: one, or one for each position of dimension 2.") {
  lk_tensor *x = in[0].tensor, *weight = in[1].tensor;
  int ndim = lk_tensor_ndim(x);
  int64_t channels = ndim > 1 ? lk_tensor_size(x, 1) : 1;
  LK_TRY(lk_tensor_check_floating(x));
  LK_REQUIRE(x->dtype == weight->dtype, "the input is %s, but weight is %s; convert one with :to",
             lk_dtype_name(x->dtype), lk_dtype_name(weight->dtype));
  LK_REQUIRE(
      lk_tensor_ndim(weight) <= 1 && (weight->numel == 1 || weight->numel == channels),
      "weight has shape %s, but an input of shape %s needs one slope, or one for each of %lld channels",
      LK_SHAPE_TEXT(&weight->layout.shape), LK_SHAPE_TEXT(&x->layout.shape), (long long)channels);
  lk_shape shape = {.ndim = ndim};
  for (int dim = 0; dim < ndim; dim++) shape.size[dim] = dim == 1 ? weight->numel : 1;
  LK_AUTO lk_tensor *slopes = NULL;
  LK_TRY(lk_reshape(weight, &shape, &slopes));
  return ACTIVATE(leaky, false, LK_TENSOR(slopes));
}

LK_FUNCTIONAL_OP(
    rrelu,
    "tensor x, number lower = 0.125, number? upper, bool training = false, bool inplace = false "
    "-> tensor",
    "leaky_relu with slopes from lower to upper, by default 1/3: random in training, and otherwise "
    "their mean.") {
  double lower = in[1].number, upper = in[2].given ? in[2].number : 1.0 / 3;
  LK_REQUIRE(lower <= upper, "lower must not be above upper, got %g and %g", lower, upper);
  LK_TRY(lk_tensor_check_floating(in[0].tensor));
  if (!in[3].flag) return ACTIVATE(leaky, in[4].flag, LK_REAL((lower + upper) / 2));
  LK_AUTO lk_tensor *slopes = NULL;
  LK_TRY(lk_tensor_new_like(in[0].tensor, &slopes));
  LK_TRY(lk_fill_uniform(slopes, lower, upper));
  return ACTIVATE(leaky, in[4].flag, LK_TENSOR(slopes));
}

LK_FUNCTIONAL_OP(glu, "tensor x, index dim = -1 -> tensor",
                 "The first half of x along dim, times the sigmoid of the second.") {
  lk_tensor *x = in[0].tensor;
  int dim = 0;
  LK_TRY(lk_tensor_check_floating(x));
  LK_TRY(lk_shape_real_dim(&x->layout.shape, in[1].index, &dim));
  int64_t half = lk_tensor_size(x, dim) / 2;
  LK_REQUIRE(lk_tensor_size(x, dim) % 2 == 0, "dimension %d of shape %s must have an even size, to be halved",
             dim + 1, LK_SHAPE_TEXT(&x->layout.shape));
  LK_AUTO lk_tensor *values = NULL;
  LK_AUTO lk_tensor *gates = NULL;
  LK_TRY(lk_slice(x, dim, 0, half, 1, &values));
  LK_TRY(lk_slice(x, dim, half, half, 1, &gates));
  LK_TRY(LK_UPDATE(sigmoid, gates));
  return LK_APPLY(mul, &out->tensor, LK_TENSOR(values), LK_TENSOR(gates));
}

LK_FUNCTIONAL_OP(softmin, "tensor x, index dim, *, dtype? dtype -> tensor", "The softmax of -x.") {
  LK_AUTO lk_tensor *y = NULL;
  LK_TRY(lk_to_dtype(in[0].tensor, in[2].given ? in[2].dtype : in[0].tensor->dtype, &y));
  LK_TRY(lk_tensor_check_floating(y));
  LK_TRY(LK_UPDATE(neg, y));
  return lk_softmax(y, in[1].index, &out->tensor);
}

/* The noise is the negative of a Gumbel variable. A draw of 0 is lifted, so that it stays finite. */
static lk_status negated_gumbel_noise(const lk_tensor *like, lk_tensor **out) {
  LK_AUTO lk_tensor *noise = NULL;
  LK_TRY(lk_tensor_new_like(like, &noise));
  LK_TRY(lk_fill_uniform(noise, 0, 1));
  LK_TRY(LK_UPDATE(clamp_min, noise, LK_REAL(FLT_MIN)));
  LK_TRY(LK_UPDATE(log, noise));
  LK_TRY(LK_UPDATE(neg, noise));
  return LK_APPLY(log, out, LK_TENSOR(noise));
}

/* Gives exact ones and zeros, which pass their gradient straight through to the probabilities. */
static lk_status harden(lk_tensor *probabilities, int64_t dim, lk_tensor **out) {
  LK_AUTO lk_tensor *constant = NULL;
  LK_AUTO lk_tensor *positions = NULL;
  LK_AUTO lk_tensor *zeros = NULL;
  LK_TRY(lk_detach(probabilities, &constant));
  LK_TRY(lk_extreme_position(LK_MAXIMUM, constant, &dim, true, NULL, &positions));
  LK_TRY(LK_APPLY(sub, &zeros, LK_TENSOR(probabilities), LK_TENSOR(constant)));
  return lk_scatter_add(zeros, dim, positions, LK_INTEGER(1), out);
}

LK_FUNCTIONAL_OP(
    gumbel_softmax, "tensor logits, number tau = 1, bool hard = false, *, index dim = -1 -> tensor",
    "A differentiable sample of a class, at temperature tau. With hard it is one-hot, and has the "
    "soft one's gradient.") {
  LK_REQUIRE(in[1].number > 0, "tau must be above 0, got %g", in[1].number);
  LK_AUTO lk_tensor *y = NULL;
  LK_AUTO lk_tensor *noise = NULL;
  LK_TRY(lk_tensor_check_floating(in[0].tensor));
  LK_TRY(lk_to_wide(in[0].tensor, &y));
  LK_TRY(negated_gumbel_noise(y, &noise));
  LK_TRY(LK_UPDATE(sub, y, LK_TENSOR(noise)));
  LK_TRY(LK_UPDATE(div, y, LK_REAL(in[1].number)));
  LK_TRY(lk_softmax(y, in[3].index, &y));
  if (in[2].flag) LK_TRY(harden(y, in[3].index, &y));
  return lk_to_dtype(y, in[0].tensor->dtype, &out->tensor);
}
