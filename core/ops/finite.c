/* nan_to_num replaces the values that are not finite. */
#include "ops/compose.h"
#include "ops/copy.h"
#include "ops/elementwise.h"
#include "ops/mask.h"
#include "tensor/layout.h"

#include <float.h>
#include <math.h>

/* The mask is made from x, so that no replacement is replaced in its turn. */
static lk_status replace(lk_tensor *x, double old, double value, lk_tensor **y) {
  LK_AUTO lk_tensor *mask = NULL;
  LK_TRY(isnan(old) ? LK_APPLY(isnan, &mask, LK_TENSOR(x)) : LK_APPLY(eq, &mask, LK_TENSOR(x), LK_REAL(old)));
  return lk_masked_fill(*y, mask, LK_REAL(value), y);
}

LK_OP_AND_IN_PLACE(nan_to_num, "tensor x, number nan = 0, number? posinf, number? neginf -> tensor",
                   "x, with NaN and the infinities replaced. Those become the dtype's extremes by default.") {
  static const double greatest[LK_DTYPE_COUNT] = {
      [LK_FLOAT16] = 0x1.FFCp15, [LK_BFLOAT16] = 0x1.FEp127, [LK_FLOAT32] = FLT_MAX, [LK_FLOAT64] = DBL_MAX};
  lk_tensor *x = in[0].tensor;
  if (!lk_dtype_is_floating(x->dtype)) return lk_clone(x, &out->tensor);
  lk_tensor_share(x, &out->tensor);
  LK_TRY(replace(x, NAN, in[1].number, &out->tensor));
  LK_TRY(replace(x, INFINITY, in[2].given ? in[2].number : greatest[x->dtype], &out->tensor));
  return replace(x, -INFINITY, in[3].given ? in[3].number : -greatest[x->dtype], &out->tensor);
}
