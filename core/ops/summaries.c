/* These summaries of a tensor are made of the reductions in reduce.c and statistics.c. */
#include "ops/arithmetic.h"
#include "ops/create.h"
#include "ops/elementwise.h"
#include "ops/loss.h"
#include "ops/matmul.h"
#include "ops/rearrange.h"
#include "ops/reduce.h"
#include "ops/statistics.h"
#include "ops/view.h"
#include "ops/widen.h"

static const lk_dims *dims_of(const lk_value *value) { return value->given ? &value->dims : NULL; }

#define SKIPPING_NAN "tensor x, dims? dim, bool keepdim = false, *, dtype? dtype -> tensor"

static lk_status sum_numbers(lk_tensor *x, const lk_value *in, lk_tensor **is_number, lk_tensor **out) {
  LK_TRY(LK_APPLY(eq, is_number, LK_TENSOR(x), LK_TENSOR(x)));
  LK_TRY(lk_where(*is_number, LK_TENSOR(x), LK_NUMBER(lk_scalar_bool(false)), out));
  return lk_sum(*out, dims_of(&in[1]), in[2].flag, out);
}

LK_OP(nansum, SKIPPING_NAN, "sum, leaving out each NaN.") {
  LK_AUTO lk_tensor *x = lk_tensor_retain(in[0].tensor);
  LK_AUTO lk_tensor *is_number = NULL;
  if (in[3].given && lk_dtype_is_floating(in[3].dtype)) LK_TRY(lk_cast(x, in[3].dtype, &x));
  LK_TRY(sum_numbers(x, in, &is_number, &out->tensor));
  return in[3].given ? lk_cast(out->tensor, in[3].dtype, &out->tensor) : LK_OK;
}

LK_OP(nanmean, SKIPPING_NAN, "mean, leaving out each NaN.") {
  LK_AUTO lk_tensor *x = lk_tensor_retain(in[0].tensor);
  LK_AUTO lk_tensor *counts = NULL;
  if (in[3].given) LK_TRY(lk_cast(x, in[3].dtype, &x));
  LK_TRY(lk_tensor_check_floating(x));
  lk_dtype dtype = x->dtype;
  LK_TRY(lk_widen(x, &x));
  LK_TRY(sum_numbers(x, in, &counts, &out->tensor));
  LK_TRY(lk_sum(counts, dims_of(&in[1]), in[2].flag, &counts));
  if (counts->numel == 1) {
    LK_TRY(lk_squeeze(counts, NULL, &counts));
    LK_TRY(lk_cast(counts, x->dtype, &counts));
    LK_TRY(lk_weighted_mean("nanmean", out->tensor, counts, &out->tensor));
  } else {
    LK_TRY(LK_APPLY(div, &out->tensor, LK_TENSOR(out->tensor), LK_TENSOR(counts)));
  }
  return lk_cast(out->tensor, dtype, &out->tensor);
}

LK_OP(aminmax, "tensor x, *, dims? dim, bool keepdim = false -> tensor, tensor", "amin and amax.") {
  LK_TRY(lk_extreme_value(LK_MINIMUM, in[0].tensor, dims_of(&in[1]), in[2].flag, &out->tensor));
  return lk_extreme_value(LK_MAXIMUM, in[0].tensor, dims_of(&in[1]), in[2].flag, &out->second);
}

#define SPREAD_AND_MEAN \
  "tensor x, dims? dim, bool? unbiased, bool keepdim = false, *, number? correction -> tensor, tensor"

static lk_status call_with_mean(lk_status (*spread)(lk_tensor *, const lk_dims *, double, bool, lk_tensor **),
                                const lk_value *in, lk_results *out) {
  LK_REQUIRE(!(in[2].given && in[4].given), "give unbiased or correction, not both");
  double correction = in[4].given ? in[4].number : !in[2].given || in[2].flag;
  LK_TRY(spread(in[0].tensor, dims_of(&in[1]), correction, in[3].flag, &out->tensor));
  return lk_mean(in[0].tensor, dims_of(&in[1]), in[3].flag, &out->second);
}

LK_OP(var_mean, SPREAD_AND_MEAN, "var and mean.") { return call_with_mean(lk_var, in, out); }

LK_OP(std_mean, SPREAD_AND_MEAN, "std and mean.") { return call_with_mean(lk_std, in, out); }

LK_OP(renorm, "tensor x, number p, index dim, number maxnorm -> tensor",
      "x, with each slice along dim scaled down to a p-norm of at most maxnorm.") {
  lk_tensor *x = in[0].tensor;
  int kept = 0;
  LK_TRY(lk_tensor_check_floating(x));
  LK_REQUIRE(lk_tensor_ndim(x) >= 2, "expected at least 2 dimensions, got shape %s",
             LK_SHAPE_TEXT(&x->layout.shape));
  LK_REQUIRE(in[1].number > 0 && in[3].number >= 0,
             "p must be positive and maxnorm must not be negative, got %g and %g", in[1].number,
             in[3].number);
  LK_TRY(lk_shape_dim(&x->layout.shape, in[2].index, &kept));
  lk_dims others = {0};
  for (int dim = 0; dim < lk_tensor_ndim(x); dim++) {
    if (dim != kept) others.dim[others.count++] = dim;
  }
  LK_AUTO lk_tensor *y = NULL;
  LK_AUTO lk_tensor *scale = NULL;
  LK_AUTO lk_tensor *is_long = NULL;
  LK_TRY(lk_widen(x, &y));
  LK_TRY(lk_norm(y, in[1].number, &others, true, &scale));
  LK_TRY(LK_APPLY(gt, &is_long, LK_TENSOR(scale), LK_REAL(in[3].number)));
  LK_TRY(LK_APPLY(add, &scale, LK_TENSOR(scale), LK_REAL(1e-7)));
  LK_TRY(LK_APPLY(div, &scale, LK_REAL(in[3].number), LK_TENSOR(scale)));
  LK_TRY(lk_where(is_long, LK_TENSOR(scale), LK_INTEGER(1), &scale));
  LK_TRY(LK_APPLY(mul, &y, LK_TENSOR(y), LK_TENSOR(scale)));
  return lk_cast(y, x->dtype, &out->tensor);
}

/* Multiplies `weights` by an optional argument that has a weight for each observation. */
static lk_status weigh(lk_tensor **weights, const lk_value *given, const char *name) {
  if (!given->given) return LK_OK;
  const lk_shape *shape = &given->tensor->layout.shape;
  LK_REQUIRE(shape->ndim <= 1 && given->tensor->numel == (*weights)->numel,
             "%s must have one weight for each of the %lld observations, got shape %s", name,
             (long long)(*weights)->numel, LK_SHAPE_TEXT(shape));
  LK_AUTO lk_tensor *factors = NULL;
  LK_TRY(lk_cast(given->tensor, (*weights)->dtype, &factors));
  return LK_APPLY(mul, weights, LK_TENSOR(*weights), LK_TENSOR(factors));
}

/* Gives the total weight, less the correction's share of it, and at least 0. */
static lk_status freedom(lk_tensor *weights, lk_tensor *total, double correction,
                         const lk_value *reliabilities, lk_tensor **out) {
  lk_tensor_share(weights, out);
  LK_TRY(weigh(out, reliabilities, "aweights"));
  LK_TRY(lk_sum(*out, NULL, false, out));
  LK_TRY(LK_APPLY(div, out, LK_TENSOR(*out), LK_TENSOR(total)));
  LK_TRY(LK_APPLY(add_scaled, out, LK_TENSOR(total), LK_TENSOR(*out), LK_REAL(-correction)));
  return LK_APPLY(relu, out, LK_TENSOR(*out));
}

/* The result is a matrix in the widened dtype. `given` holds fweights and aweights. */
static lk_status covariances(lk_tensor *x, double correction, const lk_value given[2], lk_tensor **out) {
  LK_REQUIRE(lk_tensor_ndim(x) <= 2, "expected a row for each variable, got shape %s",
             LK_SHAPE_TEXT(&x->layout.shape));
  LK_AUTO lk_tensor *rows = NULL;
  LK_AUTO lk_tensor *weights = NULL;
  LK_AUTO lk_tensor *total = NULL;
  LK_AUTO lk_tensor *y = NULL;
  LK_TRY(lk_widen(x, &rows));
  if (lk_tensor_ndim(x) < 2) LK_TRY(lk_reshape(rows, &(lk_shape){2, {1, x->numel}}, &rows));
  LK_TRY(lk_full(&(lk_shape){1, {lk_tensor_size(rows, 1)}}, lk_scalar_integer(1), rows->dtype,
                 x->storage->device, &weights));
  LK_TRY(weigh(&weights, &given[0], "fweights"));
  LK_TRY(weigh(&weights, &given[1], "aweights"));
  LK_TRY(lk_sum(weights, NULL, false, &total));
  LK_TRY(lk_matmul(rows, weights, &y));
  LK_TRY(LK_APPLY(div, &y, LK_TENSOR(y), LK_TENSOR(total)));
  LK_TRY(lk_unsqueeze(y, 1, &y));
  LK_TRY(LK_APPLY(sub, &rows, LK_TENSOR(rows), LK_TENSOR(y)));
  LK_TRY(LK_APPLY(mul, &y, LK_TENSOR(rows), LK_TENSOR(weights)));
  LK_TRY(lk_linear(rows, y, NULL, &y));
  LK_TRY(freedom(weights, total, correction, &given[1], &rows));
  return LK_APPLY(div, out, LK_TENSOR(y), LK_TENSOR(rows));
}

/* One variable gives a scalar. */
static lk_status finish_matrix(lk_dtype dtype, lk_tensor **y) {
  LK_TRY(lk_squeeze(*y, NULL, y));
  return lk_round_for(dtype, *y, y);
}

LK_OP(
    cov, "tensor x, *, number correction = 1, tensor? fweights, tensor? aweights -> tensor",
    "The covariances of the rows of x. fweights counts each column so many times, and aweights weighs it.") {
  LK_TRY(covariances(in[0].tensor, in[1].number, &in[2], &out->tensor));
  lk_dtype dtype = in[0].tensor->dtype;
  return finish_matrix(in[3].given ? lk_dtype_promote(dtype, in[3].tensor->dtype) : dtype, &out->tensor);
}

LK_OP(corrcoef, "tensor x -> tensor", "The correlations of the rows of x.") {
  LK_AUTO lk_tensor *deviations = NULL;
  lk_tensor **y = &out->tensor;
  LK_TRY(covariances(in[0].tensor, 1, (lk_value[2]){0}, y));
  LK_TRY(lk_diag(*y, 0, &deviations));
  LK_TRY(LK_APPLY(sqrt, &deviations, LK_TENSOR(deviations)));
  LK_TRY(LK_APPLY(div, y, LK_TENSOR(*y), LK_TENSOR(deviations)));
  LK_TRY(lk_unsqueeze(deviations, 1, &deviations));
  LK_TRY(LK_APPLY(div, y, LK_TENSOR(*y), LK_TENSOR(deviations)));
  LK_TRY(lk_clamp(*y, &LK_INTEGER(-1), &LK_INTEGER(1), y));
  return finish_matrix(in[0].tensor->dtype, y);
}
