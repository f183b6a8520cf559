/* These ops count the elements that fall in each bin. */
#include "autograd/autograd.h"
#include "ops/arithmetic.h"
#include "ops/compose.h"
#include "ops/create.h"
#include "ops/index.h"
#include "ops/reduce.h"
#include "ops/view.h"
#include "tensor/layout.h"

#include <math.h>

static lk_status read_range(lk_tensor *x, double *least, double *greatest) {
  LK_TRY(lk_read_extreme(LK_MINIMUM, x, least));
  return lk_read_extreme(LK_MAXIMUM, x, greatest);
}

LK_OP(bincount, "tensor x, tensor? weights, integer minlength = 0 -> tensor",
      "How often each integer from 0 occurs in a vector, or the sum of its weights.") {
  LK_NO_GRAD();
  lk_tensor *x = in[0].tensor, *weights = in[1].tensor;
  LK_TRY(lk_check_integers("x", x));
  LK_REQUIRE(lk_tensor_ndim(x) == 1, "expected a vector, got shape %s", LK_SHAPE_TEXT(&x->layout.shape));
  LK_REQUIRE(in[2].integer >= 0, "minlength cannot be negative, got %lld", (long long)in[2].integer);
  LK_AUTO lk_tensor *bins = NULL;
  LK_AUTO lk_tensor *amounts = NULL;
  if (weights) {
    LK_REQUIRE(lk_shape_equal(&weights->layout.shape, &x->layout.shape),
               "the weights have shape %s, but x has shape %s", LK_SHAPE_TEXT(&weights->layout.shape),
               LK_SHAPE_TEXT(&x->layout.shape));
    LK_TRY(lk_tensor_check_same_device(x, weights));
    LK_TRY(lk_cast(weights, weights->dtype == LK_FLOAT32 ? LK_FLOAT32 : LK_FLOAT64, &amounts));
  } else {
    LK_TRY(lk_full(&x->layout.shape, lk_scalar_integer(1), LK_INT64, x->storage->device, &amounts));
  }
  double least = 0, greatest = -1;
  if (x->numel > 0) LK_TRY(read_range(x, &least, &greatest));
  LK_REQUIRE(least >= 0 && greatest < 0x1p53, "cannot count the value %.0f: each must be from 0 up to 2^53",
             least < 0 ? least : greatest);
  LK_TRY(lk_cast(x, LK_INT64, &bins));
  return lk_scatter_into_zeros(&(lk_shape){1, {LK_MAX((int64_t)greatest + 1, in[2].integer)}}, 0, bins,
                               amounts, &out->tensor);
}

static lk_status choose_range(lk_tensor *x, double *low, double *high) {
  LK_REQUIRE(!(*low > *high), "min is %g, which is greater than max, %g", *low, *high);
  if (*low == *high && x->numel > 0) LK_TRY(read_range(x, low, high));
  if (*low == *high) --*low, ++*high;
  LK_REQUIRE(isfinite(*high - *low), "the range from %g to %g is not finite", *low, *high);
  return LK_OK;
}

LK_OP(histc, "tensor x, integer bins = 100, number min = 0, number max = 0 -> tensor",
      "The counts in bins of equal width from min to max or, if those are equal, over the range of x.") {
  LK_NO_GRAD();
  lk_tensor *x = in[0].tensor;
  int64_t count = in[1].integer;
  double low = in[2].number, high = in[3].number;
  LK_REQUIRE(count > 0, "bins must be positive, got %lld", (long long)count);
  LK_TRY(choose_range(x, &low, &high));
  LK_AUTO lk_tensor *values = NULL;
  LK_AUTO lk_tensor *index = NULL;
  LK_AUTO lk_tensor *inside = NULL;
  LK_TRY(lk_flatten(x, 0, -1, &values));
  LK_TRY(lk_cast(values, lk_dtype_is_floating(x->dtype) ? lk_dtype_widened(x->dtype) : LK_FLOAT64, &values));
  LK_TRY(LK_APPLY(ge, &inside, LK_TENSOR(values), LK_REAL(low)));
  LK_TRY(LK_APPLY(le, &index, LK_TENSOR(values), LK_REAL(high)));
  LK_TRY(LK_APPLY(logical_and, &inside, LK_TENSOR(inside), LK_TENSOR(index)));
  LK_TRY(LK_APPLY(sub, &index, LK_TENSOR(values), LK_REAL(low)));
  LK_TRY(LK_APPLY(mul, &index, LK_TENSOR(index), LK_INTEGER(count)));
  LK_TRY(LK_APPLY(div, &index, LK_TENSOR(index), LK_REAL(high - low)));
  LK_TRY(LK_APPLY(where, &index, LK_TENSOR(inside), LK_TENSOR(index), LK_INTEGER(0)));
  LK_TRY(lk_cast(index, LK_INT64, &index));
  LK_TRY(lk_clamp(index, &LK_INTEGER(0), &LK_INTEGER(count - 1), &index)); /* The last bin includes max. */
  LK_TRY(lk_scatter_into_zeros(&(lk_shape){1, {count}}, 0, index, inside, &out->tensor));
  return lk_cast(out->tensor, x->dtype, &out->tensor);
}
