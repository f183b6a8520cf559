#include "ops/compose.h"

#include "device/capturing.h"
#include "ops/copy.h"
#include "ops/create.h"
#include "ops/reduce.h"
#include "ops/slice.h"
#include "tensor/layout.h"

#include <math.h>

lk_status lk_cast(lk_tensor *x, lk_dtype dtype, lk_tensor **out) {
  return lk_to(x, dtype, x->storage->device, out);
}

lk_status lk_count_up(int64_t count, const lk_tensor *model, lk_tensor **out) {
  return lk_arange(lk_scalar_integer(0), lk_scalar_integer(count), lk_scalar_integer(1), LK_INT64,
                   model->storage->device, out);
}

lk_status lk_narrow(lk_tensor *x, int64_t dim, int64_t first, int64_t length, lk_tensor **out) {
  return lk_slice(x, dim, first, length, 1, out);
}

lk_status lk_coefficient(const char *name, double value, lk_dtype dtype, lk_operand *out) {
  *out = LK_REAL(value);
  if (lk_dtype_is_floating(dtype)) return LK_OK;
  LK_REQUIRE(value == trunc(value) && fabs(value) < 0x1p63, "%s must be an integer for %s tensors, got %g",
             name, lk_dtype_name(dtype), value);
  *out = dtype == LK_BOOL ? LK_NUMBER(lk_scalar_bool(value != 0)) : LK_INTEGER((int64_t)value);
  return LK_OK;
}

lk_status lk_check_integers(const char *name, const lk_tensor *x) {
  LK_REQUIRE(lk_dtype_category(x->dtype) == 1, "%s must be an integer tensor such as int64, got %s", name,
             lk_dtype_name(x->dtype));
  return LK_OK;
}

lk_status lk_check_range(const char *name, lk_tensor *x, double least, double most) {
  if (x->numel == 0 || lk_is_capturing()) return LK_OK;
  double low = 0, high = 0;
  LK_TRY(lk_read_extreme(LK_MINIMUM, x, &low));
  LK_TRY(lk_read_extreme(LK_MAXIMUM, x, &high));
  LK_REQUIRE(low >= least && high <= most, "%s must be from %g to %g, got %g", name, least, most,
             low >= least ? high : low);
  return LK_OK;
}

lk_status lk_write_back(lk_tensor *x, lk_results *out) {
  const lk_tensor *result = out->tensor;
  LK_REQUIRE(lk_shape_equal(&result->layout.shape, &x->layout.shape),
             "the result has shape %s, which does not fit in place in shape %s",
             LK_SHAPE_TEXT(&result->layout.shape), LK_SHAPE_TEXT(&x->layout.shape));
  LK_REQUIRE(lk_dtype_category(result->dtype) <= lk_dtype_category(x->dtype),
             "the result is %s, which cannot be stored in place in %s", lk_dtype_name(result->dtype),
             lk_dtype_name(x->dtype));
  LK_TRY(lk_assign(x, LK_TENSOR(out->tensor)));
  return lk_tensor_share(x, &out->tensor);
}
