#include "ops/statistics.h"

#include "autograd/graph.h"
#include "ops/copy.h"
#include "ops/elementwise.h"
#include "ops/reduce.h"
#include "ops/view.h"
#include "tensor/layout.h"

#include <math.h>

/* 16-bit floats go through every step in float32, and are rounded once. */
static lk_status widen(lk_tensor *x, lk_tensor **out) {
  return lk_to(x, x->dtype == LK_FLOAT64 ? LK_FLOAT64 : LK_FLOAT32, x->storage->device, out);
}

static lk_status round_like(const lk_tensor *x, lk_tensor *result, lk_tensor **out) {
  return lk_to(result, lk_dtype_is_floating(x->dtype) ? x->dtype : LK_FLOAT32, result->storage->device, out);
}

static lk_status count_reduced(const lk_tensor *x, const lk_dims *dims, int64_t *out) {
  unsigned reduced = 0;
  LK_TRY(lk_dims_resolve(dims, &x->layout.shape, &reduced));
  *out = 1;
  for (int dim = 0; dim < lk_tensor_ndim(x); dim++) *out *= reduced >> dim & 1U ? lk_tensor_size(x, dim) : 1;
  return LK_OK;
}

/* Computes a power whose gradient at 0 is 0, where that of a root would be infinite. */
static lk_status power(lk_tensor *x, double exponent, lk_tensor **out) {
  if (exponent == 1) return lk_tensor_share(x, out);
  if (exponent == 2) return LK_APPLY(square, out, LK_TENSOR(x));
  if (exponent == 0.5) return LK_APPLY(norm_root, out, LK_TENSOR(x));
  return LK_APPLY(norm_power, out, LK_TENSOR(x), LK_REAL(exponent));
}

/* The deviations sum to 0, so the mean's share of a variance's gradient is 0. */
static lk_status centre_backward(lk_node *node, lk_tensor *const *grad, lk_tensor **into) {
  (void)node;
  return lk_tensor_share(grad[0], &into[0]);
}

/* The mean's share of the second derivative is not 0. A count of 0 in the state stands for all dimensions. */
static lk_status centre_differentiable(lk_node *node, lk_tensor *const *grad, lk_tensor **into) {
  const lk_dims *dims = node->state;
  LK_AUTO lk_tensor *mean = NULL;
  LK_TRY(lk_sum(grad[0], dims->count > 0 ? dims : NULL, true, &mean));
  double count = grad[0]->numel > 0 ? (double)grad[0]->numel / (double)mean->numel : 1;
  LK_TRY(LK_APPLY(div, &mean, LK_TENSOR(mean), LK_REAL(count)));
  return LK_APPLY(sub, &into[0], LK_TENSOR(grad[0]), LK_TENSOR(mean));
}

static lk_status centre(lk_tensor **x, const lk_dims *dims) {
  static const lk_node_type type = {"var", sizeof *dims, .backward = centre_backward,
                                    .differentiable_backward = centre_differentiable};
  LK_AUTO lk_tensor *deviations = NULL;
  lk_node *node = NULL;
  {
    LK_NO_GRAD();
    LK_TRY(lk_mean(*x, dims, true, &deviations));
    LK_TRY(LK_APPLY(sub, &deviations, LK_TENSOR(*x), LK_TENSOR(deviations)));
  }
  LK_TRY(lk_node_record(&type, x, 1, deviations, &node));
  if (node && dims) *(lk_dims *)node->state = *dims;
  return lk_tensor_move(&deviations, x);
}

static lk_status variance_power(lk_tensor *x, const lk_dims *dims, double correction, bool keepdim,
                                double exponent, lk_tensor **out) {
  int64_t count = 0;
  LK_AUTO lk_tensor *y = NULL;
  LK_TRY(lk_tensor_check_floating(x));
  LK_TRY(count_reduced(x, dims, &count));
  LK_TRY(widen(x, &y));
  LK_TRY(centre(&y, dims));
  LK_TRY(centre(&y, dims)); /* far from 0, the first mean's rounding error may rival the deviations */
  LK_TRY(power(y, 2, &y));
  LK_TRY(lk_sum(y, dims, keepdim, &y));
  LK_TRY(LK_APPLY(div, &y, LK_TENSOR(y), LK_REAL(LK_MAX(0, (double)count - correction))));
  LK_TRY(power(y, exponent, &y));
  return round_like(x, y, out);
}

lk_status lk_var(lk_tensor *x, const lk_dims *dims, double correction, bool keepdim, lk_tensor **out) {
  return variance_power(x, dims, correction, keepdim, 1, out);
}

lk_status lk_std(lk_tensor *x, const lk_dims *dims, double correction, bool keepdim, lk_tensor **out) {
  return variance_power(x, dims, correction, keepdim, 0.5, out);
}

static lk_status wide_norm(lk_tensor *x, double p, const lk_dims *dims, bool keepdim, lk_tensor **out) {
  LK_TRY(lk_tensor_check_floating(x));
  LK_REQUIRE(!isnan(p), "p must be a number, got NaN");
  LK_AUTO lk_tensor *y = NULL;
  LK_TRY(widen(x, &y));
  if (p != 2) LK_TRY(LK_APPLY(abs, &y, LK_TENSOR(y)));
  if (isinf(p)) return lk_extreme_value(p > 0 ? LK_MAXIMUM : LK_MINIMUM, y, dims, keepdim, out);
  if (p == 0) {
    LK_TRY(LK_APPLY(ne, &y, LK_TENSOR(y), LK_INTEGER(0)));
    return lk_sum(y, dims, keepdim, out);
  }
  LK_TRY(power(y, p, &y));
  LK_TRY(lk_sum(y, dims, keepdim, &y));
  return power(y, 1 / p, out);
}

lk_status lk_norm(lk_tensor *x, double p, const lk_dims *dims, bool keepdim, lk_tensor **out) {
  LK_AUTO lk_tensor *y = NULL;
  LK_TRY(wide_norm(x, p, dims, keepdim, &y));
  return round_like(x, y, out);
}

lk_status lk_normalize(lk_tensor *x, double p, const lk_dims *dims, double eps, lk_tensor **out) {
  LK_AUTO lk_tensor *wide = NULL;
  LK_AUTO lk_tensor *y = NULL;
  LK_TRY(lk_tensor_check_floating(x));
  LK_TRY(widen(x, &wide));
  LK_TRY(wide_norm(wide, p, dims, true, &y));
  LK_TRY(LK_APPLY(clamp_min, &y, LK_TENSOR(y), LK_REAL(eps)));
  LK_TRY(LK_APPLY(div, &y, LK_TENSOR(wide), LK_TENSOR(y)));
  return round_like(x, y, out);
}

static lk_status direction(lk_tensor *x, const lk_shape *shape, const lk_dims *dims, double eps,
                           lk_tensor **out) {
  LK_TRY(widen(x, out));
  LK_TRY(lk_expand(*out, shape, out));
  return lk_normalize(*out, 2, dims, eps, out);
}

lk_status lk_cosine_similarity(lk_tensor *a, lk_tensor *b, int64_t dim, double eps, lk_tensor **out) {
  lk_dtype dtype = lk_operands_dtype((lk_operand[]){LK_TENSOR(a), LK_TENSOR(b)}, 2);
  LK_REQUIRE(lk_dtype_is_floating(dtype), "expected a floating-point tensor, got %s", lk_dtype_name(dtype));
  LK_REQUIRE(eps >= 0, "eps must not be negative, got %g", eps);
  lk_shape shape;
  lk_dims along = {1, {dim}};
  LK_AUTO lk_tensor *y = NULL;
  LK_AUTO lk_tensor *other = NULL;
  LK_TRY(lk_shape_broadcast(&a->layout.shape, &b->layout.shape, &shape));
  LK_TRY(direction(a, &shape, &along, eps, &y));
  LK_TRY(direction(b, &shape, &along, eps, &other));
  LK_TRY(LK_APPLY(mul, &y, LK_TENSOR(y), LK_TENSOR(other)));
  LK_TRY(lk_sum(y, &along, false, &y));
  return lk_to(y, dtype, y->storage->device, out);
}

/* Gives the shift that keeps the exponentials in range: the maximum, or 0 where subtracting that would give
 * NaN. */
static lk_status finite_maximum(lk_tensor *x, const lk_dims *dims, lk_tensor **out) {
  LK_NO_GRAD();
  if (x->numel == 0) return lk_sum(x, dims, true, out);
  LK_AUTO lk_tensor *infinite = NULL;
  LK_TRY(lk_extreme_value(LK_MAXIMUM, x, dims, true, out));
  LK_TRY(LK_APPLY(isinf, &infinite, LK_TENSOR(*out)));
  return LK_APPLY(where, out, LK_TENSOR(infinite), LK_INTEGER(0), LK_TENSOR(*out));
}

lk_status lk_logsumexp(lk_tensor *x, const lk_dims *dims, bool keepdim, lk_tensor **out) {
  LK_AUTO lk_tensor *y = NULL;
  LK_AUTO lk_tensor *shift = NULL;
  LK_TRY(widen(x, &y));
  LK_TRY(finite_maximum(y, dims, &shift));
  LK_TRY(LK_APPLY(sub, &y, LK_TENSOR(y), LK_TENSOR(shift)));
  LK_TRY(LK_APPLY(exp, &y, LK_TENSOR(y)));
  LK_TRY(lk_sum(y, dims, keepdim, &y));
  LK_TRY(LK_APPLY(log, &y, LK_TENSOR(y)));
  LK_TRY(lk_reshape(shift, &y->layout.shape, &shift));
  LK_TRY(LK_APPLY(add, &y, LK_TENSOR(y), LK_TENSOR(shift)));
  return round_like(x, y, out);
}

#define SPREAD "tensor x, dims? dim, bool? unbiased, bool keepdim = false, *, number? correction -> tensor"

static lk_status call_spread(double exponent, const lk_value *in, lk_results *out) {
  LK_REQUIRE(!(in[2].given && in[4].given), "give unbiased or correction, not both");
  double correction = in[4].given ? in[4].number : !in[2].given || in[2].flag;
  return variance_power(in[0].tensor, in[1].given ? &in[1].dims : NULL, correction, in[3].flag, exponent,
                        &out->tensor);
}

LK_OP(var, SPREAD,
      "The variance over some dimensions, or all. It divides by n - correction, by default n - 1.") {
  return call_spread(1, in, out);
}

LK_OP(std, SPREAD, "The square root of var.") { return call_spread(0.5, in, out); }

LK_OP(norm, "tensor x, number p = 2, dims? dim, bool keepdim = false, *, dtype? dtype -> tensor",
      "The p-norm over some dimensions, or all.") {
  LK_AUTO lk_tensor *x = lk_tensor_retain(in[0].tensor);
  if (in[4].given) LK_TRY(lk_to(x, in[4].dtype, x->storage->device, &x));
  return lk_norm(x, in[1].number, in[2].given ? &in[2].dims : NULL, in[3].flag, &out->tensor);
}

LK_FUNCTIONAL_OP(normalize, "tensor x, number p = 2, dims? dim, number eps = 1e-12 -> tensor",
                 "x divided by its p-norm along dim, by default 2, or by eps if that is greater.") {
  return lk_normalize(in[0].tensor, in[1].number, in[2].given ? &in[2].dims : &(lk_dims){1, {1}},
                      in[3].number, &out->tensor);
}

LK_FUNCTIONAL_OP(cosine_similarity, "tensor x1, tensor x2, index dim = 2, number eps = 1e-8 -> tensor",
                 "The cosine of the angle between x1 and x2 along dim.") {
  return lk_cosine_similarity(in[0].tensor, in[1].tensor, in[2].index, in[3].number, &out->tensor);
}

LK_OP(logsumexp, "tensor x, dims dim, bool keepdim = false -> tensor",
      "The logarithm of the sum of exponentials, computed stably.") {
  return lk_logsumexp(in[0].tensor, &in[1].dims, in[2].flag, &out->tensor);
}
