/* These kinds of dropout drop whole channels, or keep the mean and the variance that selu gives. */
#include "ops/create.h"
#include "ops/layer_steps.h"
#include "ops/random.h"

#include <math.h>

/* Draws dropout's factor, 0 or 1 / (1 - p), for each position of the first `ndim` dimensions. */
static lk_status draw_factors(const lk_tensor *x, int ndim, double p, lk_tensor **out) {
  lk_shape shape = x->layout.shape;
  for (int dim = ndim; dim < shape.ndim; dim++) shape.size[dim] = 1;
  LK_AUTO lk_tensor *ones = NULL;
  LK_TRY(lk_full(&shape, lk_scalar_integer(1), x->dtype, x->storage->device, &ones));
  return lk_dropout(ones, p, out);
}

static lk_status read_chance(const lk_value *in, double *p) {
  LK_REQUIRE(in[1].number >= 0 && in[1].number <= 1, "p must be from 0 to 1, got %g", in[1].number);
  *p = in[2].flag ? in[1].number : 0;
  return LK_OK;
}

static lk_status drop_channels(const lk_value *in, int extents, lk_results *out) {
  lk_tensor *x = in[0].tensor;
  double p = 0;
  LK_TRY(read_chance(in, &p));
  LK_TRY(lk_channels_check(x, extents));
  if (p == 0 || p == 1) return lk_dropout(x, p, &out->tensor);
  LK_AUTO lk_tensor *factors = NULL;
  LK_TRY(draw_factors(x, lk_tensor_ndim(x) - extents, p, &factors));
  return LK_APPLY(mul, &out->tensor, LK_TENSOR(x), LK_TENSOR(factors));
}

LK_FUNCTIONAL_OP(dropout1d, "tensor x, number p = 0.5, bool training = true -> tensor",
                 "Dropout of whole channels of [batch, channels, length].") {
  return drop_channels(in, 1, out);
}

LK_FUNCTIONAL_OP(dropout3d, "tensor x, number p = 0.5, bool training = true -> tensor",
                 "Dropout of whole channels of [batch, channels, depth, height, width].") {
  return drop_channels(in, 3, out);
}

/* What is dropped takes selu's least value. A scale and a shift then restore the mean and the variance. */
static lk_status drop_to_saturation(const lk_value *in, int ndim, lk_results *out) {
  const double saturation = -1.7580993408473766;
  lk_tensor *x = in[0].tensor;
  double p = 0;
  LK_TRY(read_chance(in, &p));
  if (p == 0) return lk_tensor_share(x, &out->tensor);
  if (p == 1) return lk_dropout(x, p, &out->tensor);
  LK_TRY(lk_tensor_check_floating(x));
  LK_REQUIRE(ndim <= lk_tensor_ndim(x), "expected shape [batch, channels, ...], got %s",
             LK_SHAPE_TEXT(&x->layout.shape));
  LK_AUTO lk_tensor *kept = NULL;
  LK_AUTO lk_tensor *y = NULL;
  LK_TRY(lk_to_wide(x, &y));
  LK_TRY(draw_factors(y, ndim, p, &kept));
  LK_TRY(LK_UPDATE(ne, kept, LK_INTEGER(0)));
  LK_TRY(LK_APPLY(where, &y, LK_TENSOR(kept), LK_TENSOR(y), LK_REAL(saturation)));
  LK_TRY(LK_UPDATE(sub, y, LK_REAL(saturation * p)));
  LK_TRY(LK_UPDATE(div, y, LK_REAL(sqrt((1 - p) * (1 + p * saturation * saturation)))));
  return lk_to_dtype(y, x->dtype, &out->tensor);
}

LK_FUNCTIONAL_OP(alpha_dropout, "tensor x, number p = 0.5, bool training = false -> tensor",
                 "Dropout that keeps a mean of 0 and a variance of 1, for use with selu.") {
  return drop_to_saturation(in, lk_tensor_ndim(in[0].tensor), out);
}

LK_FUNCTIONAL_OP(feature_alpha_dropout, "tensor x, number p = 0.5, bool training = false -> tensor",
                 "alpha_dropout of whole channels of [batch, channels, ...].") {
  return drop_to_saturation(in, 2, out);
}
