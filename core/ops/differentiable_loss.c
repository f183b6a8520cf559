/* This is the differentiable backward of cross_entropy on labels. kernels/loss.h gives its formula. */
#include "ops/differentiable.h"

#include "ops/copy.h"
#include "ops/create.h"
#include "ops/reduce.h"
#include "ops/softmax.h"
#include "ops/view.h"

/* Gives each row's smoothed and weighted target. `labels` has a last size of 1. */
static lk_status target_rows(const lk_cross_entropy_call *call, lk_tensor *labels, lk_dtype dtype,
                             lk_tensor **out) {
  lk_device *device = labels->storage->device;
  int64_t classes = lk_tensor_size(call->logits, lk_tensor_ndim(call->logits) - 1);
  LK_TRY(lk_arange(lk_scalar_integer(0), lk_scalar_integer(classes), lk_scalar_integer(1), LK_INT64, device,
                   out));
  LK_TRY(LK_APPLY(eq, out, LK_TENSOR(labels), LK_TENSOR(*out)));
  LK_TRY(lk_to(*out, dtype, device, out));
  if (call->smoothing > 0) {
    LK_TRY(LK_APPLY(add_scaled, out, LK_REAL(call->smoothing / (double)classes), LK_TENSOR(*out),
                    LK_REAL(1 - call->smoothing)));
  }
  return call->weight ? LK_APPLY(mul, out, LK_TENSOR(*out), LK_TENSOR(call->weight)) : LK_OK;
}

/* An ignored row may hold any logits, and the divisor is 0 if all rows are ignored. The selections keep the
 * NaNs of both out of every derivative. */
lk_status lk_cross_entropy_gradient(const lk_cross_entropy_call *call, lk_tensor *grad, lk_tensor **out) {
  lk_device *device = call->logits->storage->device;
  lk_dtype dtype = lk_dtype_widened(call->logits->dtype);
  LK_AUTO lk_tensor *labels = NULL;
  LK_AUTO lk_tensor *counted = NULL;
  LK_AUTO lk_tensor *target = NULL;
  LK_AUTO lk_tensor *mass = NULL;
  LK_AUTO lk_tensor *rows = NULL;
  LK_AUTO lk_tensor *scale = NULL;
  LK_AUTO lk_tensor *divisor = NULL;
  LK_TRY(lk_unsqueeze(call->target, -1, &labels));
  LK_TRY(LK_APPLY(ne, &counted, LK_TENSOR(labels), LK_INTEGER(call->ignore_index)));
  LK_TRY(target_rows(call, labels, dtype, &target));
  LK_TRY(lk_sum(target, &(lk_dims){1, {-1}}, true, &mass));

  LK_TRY(lk_to(call->logits, dtype, device, &rows));
  LK_TRY(LK_APPLY(where, &rows, LK_TENSOR(counted), LK_TENSOR(rows), LK_INTEGER(0)));
  LK_TRY(lk_softmax(rows, -1, &rows));
  LK_TRY(LK_APPLY(mul, &rows, LK_TENSOR(rows), LK_TENSOR(mass)));
  LK_TRY(LK_APPLY(sub, &rows, LK_TENSOR(rows), LK_TENSOR(target)));

  LK_TRY(lk_to(grad, dtype, device, &scale));
  LK_TRY(lk_unsqueeze(scale, -1, &scale));
  LK_TRY(LK_APPLY(where, &scale, LK_TENSOR(counted), LK_TENSOR(scale), LK_INTEGER(0)));
  LK_TRY(LK_APPLY(where, &divisor, LK_TENSOR(counted), LK_TENSOR(call->divisor), LK_INTEGER(1)));
  LK_TRY(LK_APPLY(div, &scale, LK_TENSOR(scale), LK_TENSOR(divisor)));
  return LK_APPLY(mul, out, LK_TENSOR(rows), LK_TENSOR(scale));
}
