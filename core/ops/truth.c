/* These reductions answer yes or no. */
#include "ops/reduce.h"

#include "autograd/graph.h"
#include "ops/copy.h"
#include "ops/elementwise.h"

/* Bytes are never negative, so any of them is true if the greatest is, and all are if the least is. */
static lk_status quantify(lk_extreme which, lk_tensor *x, const lk_dims *dims, bool keepdim,
                          lk_tensor **out) {
  LK_AUTO lk_tensor *flags = lk_tensor_retain(x);
  if (lk_dtype_size(x->dtype) > 1) LK_TRY(LK_APPLY(ne, &flags, LK_TENSOR(x), LK_INTEGER(0)));
  if (x->numel == 0) { /* there is no extreme; the sum is 0, and the product 1 */
    LK_TRY((which == LK_MAXIMUM ? lk_sum : lk_prod)(flags, dims, keepdim, &flags));
  } else {
    LK_TRY(lk_extreme_value(which, flags, dims, keepdim, &flags));
  }
  return lk_to(flags, LK_BOOL, x->storage->device, out);
}

lk_status lk_any(lk_tensor *x, const lk_dims *dims, bool keepdim, lk_tensor **out) {
  return quantify(LK_MAXIMUM, x, dims, keepdim, out);
}

lk_status lk_all(lk_tensor *x, const lk_dims *dims, bool keepdim, lk_tensor **out) {
  return quantify(LK_MINIMUM, x, dims, keepdim, out);
}

static lk_status read_truth(lk_tensor *flag, bool *out) {
  lk_scalar value;
  LK_TRY(lk_tensor_item(flag, &value));
  *out = value.as.integer != 0;
  return LK_OK;
}

lk_status lk_all_true(lk_tensor *x, bool *out) {
  LK_AUTO lk_tensor *flag = NULL;
  LK_TRY(lk_all(x, NULL, false, &flag));
  return read_truth(flag, out);
}

lk_status lk_equal(lk_tensor *a, lk_tensor *b, bool *out) {
  *out = false;
  LK_TRY(lk_tensor_check_same_device(a, b));
  if (!lk_shape_equal(&a->layout.shape, &b->layout.shape)) return LK_OK;
  LK_AUTO lk_tensor *same = NULL;
  LK_TRY(LK_APPLY(eq, &same, LK_TENSOR(a), LK_TENSOR(b)));
  return lk_all_true(same, out);
}

static lk_status isclose(lk_tensor *a, lk_tensor *b, double rtol, double atol, bool equal_nan,
                         lk_tensor **out) {
  LK_NO_GRAD();
  LK_REQUIRE(rtol >= 0 && atol >= 0, "rtol and atol cannot be negative, got %g and %g", rtol, atol);
  LK_AUTO lk_tensor *wide = NULL;
  LK_AUTO lk_tensor *tolerance = NULL;
  LK_TRY(lk_to(b, b->dtype == LK_FLOAT32 ? LK_FLOAT32 : LK_FLOAT64, b->storage->device, &wide));
  LK_TRY(LK_APPLY(abs, &tolerance, LK_TENSOR(wide)));
  LK_TRY(LK_APPLY(add_scaled, &tolerance, LK_REAL(atol), LK_TENSOR(tolerance), LK_REAL(rtol)));
  LK_TRY(LK_APPLY(within, out, LK_TENSOR(a), LK_TENSOR(wide), LK_TENSOR(tolerance)));
  if (!equal_nan) return LK_OK;
  LK_AUTO lk_tensor *first = NULL;
  LK_AUTO lk_tensor *both = NULL;
  LK_TRY(LK_APPLY(isnan, &first, LK_TENSOR(a)));
  LK_TRY(LK_APPLY(isnan, &both, LK_TENSOR(b)));
  LK_TRY(LK_APPLY(logical_and, &both, LK_TENSOR(first), LK_TENSOR(both)));
  return LK_APPLY(logical_or, out, LK_TENSOR(*out), LK_TENSOR(both));
}

lk_status lk_allclose(lk_tensor *a, lk_tensor *b, double rtol, double atol, bool equal_nan, bool *out) {
  LK_AUTO lk_tensor *close = NULL;
  LK_TRY(isclose(a, b, rtol, atol, equal_nan, &close));
  return lk_all_true(close, out);
}

static lk_status call_quantifier(lk_extreme which, const lk_value *in, lk_results *out) {
  LK_TRY(quantify(which, in[0].tensor, in[1].given ? &in[1].dims : NULL, in[2].flag, &out->tensor));
  if (in[1].given || in[2].flag) return LK_OK;
  LK_TRY(read_truth(out->tensor, &out->truth));
  lk_tensor_clear(&out->tensor);
  return LK_OK;
}

LK_OP(any, "tensor x, dims? dim, bool keepdim = false -> tensor|bool",
      "Whether any element is not zero: a boolean, without dim.") {
  return call_quantifier(LK_MAXIMUM, in, out);
}

LK_OP(all, "tensor x, dims? dim, bool keepdim = false -> tensor|bool",
      "Whether no element is zero: a boolean, without dim.") {
  return call_quantifier(LK_MINIMUM, in, out);
}

LK_OP(equal, "tensor a, tensor b -> bool", "Whether two tensors have one shape and equal elements.") {
  return lk_equal(in[0].tensor, in[1].tensor, &out->truth);
}

#define TOLERANCES "tensor a, tensor b, *, number rtol = 1e-5, number atol = 1e-8, bool equal_nan = false"

LK_OP(isclose, TOLERANCES " -> tensor", "Where a is within atol + rtol * abs(b) of b.") {
  return isclose(in[0].tensor, in[1].tensor, in[2].number, in[3].number, in[4].flag, &out->tensor);
}

LK_OP(allclose, TOLERANCES " -> bool", "Whether isclose holds everywhere.") {
  return lk_allclose(in[0].tensor, in[1].tensor, in[2].number, in[3].number, in[4].flag, &out->truth);
}
