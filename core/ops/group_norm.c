/* These ops normalise each item of a batch by the statistics of neighbouring channels. */
#include "ops/channel.h"
#include "ops/create.h"
#include "ops/layer_steps.h"
#include "ops/pad.h"
#include "ops/pooling.h"
#include "ops/row_norm.h"
#include "ops/view.h"

static lk_status check_vector(const lk_tensor *x, const char *name, const lk_tensor *vector) {
  if (!vector) return LK_OK;
  LK_REQUIRE(lk_tensor_ndim(vector) == 1 && vector->numel == lk_tensor_size(x, 1),
             "an input of shape %s has %lld channels, but %s has shape %s", LK_SHAPE_TEXT(&x->layout.shape),
             (long long)lk_tensor_size(x, 1), name, LK_SHAPE_TEXT(&vector->layout.shape));
  LK_REQUIRE(vector->dtype == x->dtype || vector->dtype == lk_dtype_widened(x->dtype),
             "the input is %s, but %s is %s; convert one with :to", lk_dtype_name(x->dtype), name,
             lk_dtype_name(vector->dtype));
  return LK_OK;
}

static lk_status scale_and_shift(lk_tensor **x, lk_tensor *weight, lk_tensor *bias) {
  lk_shape channels = {1, {lk_tensor_size(*x, 1)}};
  LK_AUTO lk_tensor *centre = NULL;
  LK_AUTO lk_tensor *scale = lk_tensor_retain(weight);
  LK_TRY(lk_full(&channels, lk_scalar_integer(0), (*x)->dtype, (*x)->storage->device, &centre));
  if (!scale) LK_TRY(LK_APPLY(add, &scale, LK_TENSOR(centre), LK_INTEGER(1)));
  return lk_channel_affine(*x, centre, scale, bias, x);
}

LK_FUNCTIONAL_OP(
    group_norm, "tensor x, integer num_groups, tensor? weight, tensor? bias, number eps = 1e-5 -> tensor",
    "Brings each group of an item's channels to mean 0 and variance 1, then scales and shifts each "
    "channel.") {
  lk_tensor *x = in[0].tensor, *weight = in[2].tensor, *bias = in[3].tensor;
  const lk_shape *shape = &x->layout.shape;
  int64_t groups = in[1].integer;
  LK_TRY(lk_tensor_check_floating(x));
  LK_REQUIRE(shape->ndim >= 2, "expected shape [batch, channels, ...], got %s", LK_SHAPE_TEXT(shape));
  LK_REQUIRE(groups > 0 && shape->size[1] % groups == 0,
             "an input of shape %s has %lld channels, which do not divide into %lld groups",
             LK_SHAPE_TEXT(shape), (long long)shape->size[1], (long long)groups);
  LK_TRY(check_vector(x, "weight", weight));
  LK_TRY(check_vector(x, "bias", bias));
  lk_shape group = {1, {lk_shape_product(shape, 1, shape->ndim) / groups}};
  LK_AUTO lk_tensor *y = NULL;
  LK_TRY(lk_to_wide(x, &y));
  LK_TRY(lk_reshape(y, &(lk_shape){3, {shape->size[0], groups, group.size[0]}}, &y));
  LK_TRY(lk_layer_norm(y, &group, NULL, NULL, in[4].number, &y));
  LK_TRY(lk_reshape(y, shape, &y));
  if (weight || bias) LK_TRY(scale_and_shift(&y, weight, bias));
  return lk_to_dtype(y, x->dtype, &out->tensor);
}

LK_FUNCTIONAL_OP(local_response_norm,
                 "tensor x, integer size, number alpha = 1e-4, number beta = 0.75, number k = 1 -> tensor",
                 "x / (k + alpha times the mean square of `size` neighbouring channels) ^ beta.") {
  lk_tensor *x = in[0].tensor;
  int64_t size = in[1].integer;
  LK_TRY(lk_tensor_check_floating(x));
  LK_REQUIRE(lk_tensor_ndim(x) >= 3, "expected shape [batch, channels, length, ...], got %s",
             LK_SHAPE_TEXT(&x->layout.shape));
  LK_REQUIRE(size >= 1 && size <= INT32_MAX, "size must be from 1 to %d, got %lld", INT32_MAX,
             (long long)size);
  if (x->numel == 0) return lk_clone(x, &out->tensor);
  lk_window window = {.size = {size, 1}, .stride = {1, 1}, .dilation = {1, 1}};
  lk_sizes margins = {(int64_t[]){0, 0, size / 2, (size - 1) / 2}, 4, true};
  LK_AUTO lk_tensor *wide = NULL;
  LK_AUTO lk_tensor *y = NULL;
  LK_TRY(lk_to_wide(x, &wide));
  LK_TRY(lk_flatten(wide, 2, -1, &y));
  LK_TRY(LK_UPDATE(square, y));
  LK_TRY(lk_pad(y, margins, LK_PAD_CONSTANT, lk_scalar_integer(0), &y));
  LK_TRY(lk_avg_pool2d(y, &window, false, true, 0, &y));
  LK_TRY(lk_reshape(y, &x->layout.shape, &y));
  LK_TRY(LK_APPLY(add_scaled, &y, LK_REAL(in[4].number), LK_TENSOR(y), LK_REAL(in[2].number)));
  LK_TRY(LK_UPDATE(pow, y, LK_REAL(in[3].number)));
  LK_TRY(LK_APPLY(div, &y, LK_TENSOR(wide), LK_TENSOR(y)));
  return lk_to_dtype(y, x->dtype, &out->tensor);
}
