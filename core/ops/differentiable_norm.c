/* This is the differentiable backward of layer and RMS normalisation. */
#include "ops/differentiable.h"

#include "ops/copy.h"
#include "ops/reduce.h"

static lk_status widen(lk_tensor *x, lk_tensor **out) {
  return lk_to(x, lk_dtype_widened(x->dtype), x->storage->device, out);
}

/* This does not call lk_mean, because DDP would take the mean of a single row for a term of the loss. */
static lk_status row_mean(lk_tensor *x, int ndim, lk_tensor **out) {
  lk_dims dims = {.count = ndim};
  for (int i = 0; i < ndim; i++) dims.dim[i] = -1 - i;
  int64_t count = lk_shape_product(&x->layout.shape, lk_tensor_ndim(x) - ndim, lk_tensor_ndim(x));
  LK_TRY(lk_sum(x, &dims, true, out));
  return LK_APPLY(div, out, LK_TENSOR(*out), LK_REAL((double)LK_MAX(count, 1)));
}

static lk_status centre(const lk_row_norm_call *call, lk_tensor **x) {
  if (!call->centred) return LK_OK;
  LK_AUTO lk_tensor *mean = NULL;
  LK_TRY(row_mean(*x, call->ndim, &mean));
  return LK_APPLY(sub, x, LK_TENSOR(*x), LK_TENSOR(mean));
}

/* With n = x * scale and h = grad * weight, the gradient of x is (h - mean(h) - n * mean(h * n)) * scale. */
lk_status lk_row_norm_gradients(const lk_row_norm_call *call, lk_tensor *grad, lk_tensor **grad_x,
                                lk_tensor **grad_weight) {
  LK_AUTO lk_tensor *n = NULL;
  LK_AUTO lk_tensor *scale = NULL;
  LK_AUTO lk_tensor *h = NULL;
  LK_AUTO lk_tensor *along = NULL;
  LK_TRY(widen(call->x, &n));
  LK_TRY(centre(call, &n));
  LK_TRY(LK_APPLY(square, &scale, LK_TENSOR(n)));
  LK_TRY(row_mean(scale, call->ndim, &scale));
  LK_TRY(LK_APPLY(add, &scale, LK_TENSOR(scale), LK_REAL(call->eps)));
  LK_TRY(LK_APPLY(rsqrt, &scale, LK_TENSOR(scale)));
  LK_TRY(LK_APPLY(mul, &n, LK_TENSOR(n), LK_TENSOR(scale)));
  LK_TRY(widen(grad, &h));
  if (grad_weight) LK_TRY(LK_APPLY(mul, grad_weight, LK_TENSOR(h), LK_TENSOR(n)));
  if (!grad_x) return LK_OK;

  if (call->weight) LK_TRY(LK_APPLY(mul, &h, LK_TENSOR(h), LK_TENSOR(call->weight)));
  LK_TRY(LK_APPLY(mul, &along, LK_TENSOR(h), LK_TENSOR(n)));
  LK_TRY(row_mean(along, call->ndim, &along));
  LK_TRY(LK_APPLY(mul, &along, LK_TENSOR(along), LK_TENSOR(n)));
  LK_TRY(centre(call, &h));
  LK_TRY(LK_APPLY(sub, &h, LK_TENSOR(h), LK_TENSOR(along)));
  return LK_APPLY(mul, grad_x, LK_TENSOR(h), LK_TENSOR(scale));
}
