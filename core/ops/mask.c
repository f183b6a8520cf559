#include "ops/mask.h"

#include "ops/copy.h"
#include "ops/create.h"
#include "ops/elementwise.h"
#include "ops/view.h"
#include "tensor/layout.h"

lk_status lk_masked_fill(lk_tensor *x, lk_tensor *mask, lk_operand value, lk_tensor **out) {
  LK_REQUIRE(mask->dtype == LK_BOOL, "the mask must be a bool tensor, got %s", lk_dtype_name(mask->dtype));
  LK_AUTO lk_tensor *converted = NULL;
  if (value.tensor) {
    LK_REQUIRE(lk_tensor_ndim(value.tensor) == 0,
               "the value must be a number or a scalar, got shape %s; use where",
               LK_SHAPE_TEXT(&value.tensor->layout.shape));
    LK_TRY(lk_to(value.tensor, x->dtype, x->storage->device, &converted));
    value.tensor = converted;
  } else {
    LK_TRY(lk_scalar_convert(value.number, x->dtype, &value.number));
  }
  return LK_APPLY(where, out, LK_TENSOR(mask), value, LK_TENSOR(x));
}

static lk_status count_from(int64_t first, int64_t count, lk_device *device, lk_tensor **out) {
  return lk_arange(lk_scalar_integer(first), lk_scalar_integer(first + count), lk_scalar_integer(1), LK_INT64,
                   device, out);
}

lk_status lk_keep_triangle(lk_triangle which, lk_tensor *x, int64_t diagonal, lk_tensor **out) {
  int ndim = lk_tensor_ndim(x);
  LK_REQUIRE(ndim >= 2, "expected a matrix or a batch of them, got shape %s",
             LK_SHAPE_TEXT(&x->layout.shape));
  if (x->numel == 0) return lk_clone(x, out);
  int64_t rows = lk_tensor_size(x, ndim - 2), columns = lk_tensor_size(x, ndim - 1);
  LK_AUTO lk_tensor *edges = NULL;
  LK_AUTO lk_tensor *outside = NULL;
  LK_TRY(count_from(LK_MAX(-rows, LK_MIN(diagonal, columns)), rows, x->storage->device, &edges));
  LK_TRY(lk_unsqueeze(edges, 1, &edges));
  LK_TRY(count_from(0, columns, x->storage->device, &outside));
  LK_TRY(lk_elementwise(which == LK_LOWER ? lk_formula_gt : lk_formula_lt,
                        (lk_operand[]){LK_TENSOR(outside), LK_TENSOR(edges)}, &outside));
  return lk_masked_fill(x, outside, LK_INTEGER(0), out);
}

/* Makes an op's result that of its in-place form. */
static lk_status write_back(lk_tensor *x, lk_results *out) {
  LK_REQUIRE(lk_shape_equal(&out->tensor->layout.shape, &x->layout.shape),
             "the result has shape %s, which does not fit in place in shape %s",
             LK_SHAPE_TEXT(&out->tensor->layout.shape), LK_SHAPE_TEXT(&x->layout.shape));
  LK_TRY(lk_assign(x, LK_TENSOR(out->tensor)));
  return lk_tensor_share(x, &out->tensor);
}

#define MASKING_OP(name, parameters, help, call)                           \
  LK_OP(name, "tensor x, " parameters " -> tensor", help) { return call; } \
  LK_OP(name##_, "tensor x, " parameters " -> tensor", help) {             \
    LK_TRY(call);                                                          \
    return write_back(in[0].tensor, out);                                  \
  }

MASKING_OP(masked_fill, "tensor mask, operand value", "x, with value where the mask holds.",
           lk_masked_fill(in[0].tensor, in[1].tensor, in[2].operand, &out->tensor))
MASKING_OP(tril, "integer diagonal = 0", "Each matrix with zeros above a diagonal; 0 is the main one.",
           lk_keep_triangle(LK_LOWER, in[0].tensor, in[1].integer, &out->tensor))
MASKING_OP(triu, "integer diagonal = 0", "Each matrix with zeros below a diagonal; 0 is the main one.",
           lk_keep_triangle(LK_UPPER, in[0].tensor, in[1].integer, &out->tensor))
