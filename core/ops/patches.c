/* These ops move an image's elements between its channels and its pixels. */
#include "ops/create.h"
#include "ops/join.h"
#include "ops/layer_steps.h"
#include "ops/pad.h"
#include "ops/slice.h"
#include "ops/view.h"

/* Views x as `parts`, and copies those in another order to a tensor of shape `result`. */
static lk_status shuffle(lk_tensor *x, const lk_shape *parts, const lk_dims *order, const lk_shape *result,
                         lk_tensor **out) {
  LK_AUTO lk_tensor *y = NULL;
  LK_TRY(lk_reshape(x, parts, &y));
  LK_TRY(lk_permute(y, order, &y));
  LK_TRY(lk_clone(y, &y));
  return lk_reshape(y, result, out);
}

static lk_status check_factor(const lk_shape *shape, int64_t factor) {
  LK_REQUIRE(shape->ndim >= 3, "expected shape [..., channels, height, width], got %s", LK_SHAPE_TEXT(shape));
  LK_REQUIRE(factor >= 1 && factor <= INT32_MAX, "the factor must be from 1 to %d, got %lld", INT32_MAX,
             (long long)factor);
  return LK_OK;
}

LK_FUNCTIONAL_OP(pixel_shuffle, "tensor x, integer upscale_factor -> tensor",
                 "Turns [..., C r r, H, W] into [..., C, H r, W r].") {
  lk_shape shape = in[0].tensor->layout.shape;
  int64_t factor = in[1].integer;
  LK_TRY(check_factor(&shape, factor));
  int64_t *size = &shape.size[shape.ndim - 3];
  LK_REQUIRE(size[0] % (factor * factor) == 0,
             "shape %s has %lld channels, which is no multiple of the square of the factor %lld",
             LK_SHAPE_TEXT(&shape), (long long)size[0], (long long)factor);
  size[0] /= factor * factor;
  lk_shape parts = {5, {lk_shape_product(&shape, 0, shape.ndim - 2), factor, factor, size[1], size[2]}};
  LK_TRY(lk_shape_count(&parts, &(int64_t){0}));
  size[1] *= factor, size[2] *= factor;
  return shuffle(in[0].tensor, &parts, &(lk_dims){5, {0, 3, 1, 4, 2}}, &shape, &out->tensor);
}

LK_FUNCTIONAL_OP(pixel_unshuffle, "tensor x, integer downscale_factor -> tensor",
                 "Turns [..., C, H r, W r] into [..., C r r, H, W].") {
  lk_shape shape = in[0].tensor->layout.shape;
  int64_t factor = in[1].integer;
  LK_TRY(check_factor(&shape, factor));
  int64_t *size = &shape.size[shape.ndim - 3];
  LK_REQUIRE(size[1] % factor == 0 && size[2] % factor == 0,
             "the height and width of shape %s must be multiples of the factor %lld", LK_SHAPE_TEXT(&shape),
             (long long)factor);
  size[1] /= factor, size[2] /= factor;
  lk_shape parts = {5, {lk_shape_product(&shape, 0, shape.ndim - 2), size[1], factor, size[2], factor}};
  LK_TRY(lk_shape_count(&(lk_shape){3, {size[0], factor, factor}}, &size[0]));
  return shuffle(in[0].tensor, &parts, &(lk_dims){5, {0, 2, 4, 1, 3}}, &shape, &out->tensor);
}

LK_FUNCTIONAL_OP(channel_shuffle, "tensor x, integer groups -> tensor",
                 "Interleaves the groups of channels of [batch, channels, ...].") {
  const lk_shape *shape = &in[0].tensor->layout.shape;
  int64_t groups = in[1].integer;
  LK_REQUIRE(shape->ndim >= 3, "expected shape [batch, channels, length, ...], got %s", LK_SHAPE_TEXT(shape));
  LK_REQUIRE(groups > 0 && shape->size[1] % groups == 0,
             "an input of shape %s has %lld channels, which do not divide into %lld groups",
             LK_SHAPE_TEXT(shape), (long long)shape->size[1], (long long)groups);
  lk_shape parts = {
      4, {shape->size[0], groups, shape->size[1] / groups, lk_shape_product(shape, 2, shape->ndim)}};
  return shuffle(in[0].tensor, &parts, &(lk_dims){4, {0, 2, 1, 3}}, shape, &out->tensor);
}

/* Each pair gives the rows, then the columns. `count` is the number of patches along each. */
typedef struct patch_plan {
  int64_t taps[2], dilation[2], padding[2], stride[2], count[2];
} patch_plan;

/* Both directions take one step for each row and each column of the kernel. */
enum { MOST_TAPS = 1 << 14 };

/* Reads kernel_size, dilation, padding and stride, for images of this height and width. */
static lk_status read_plan(const lk_value *in, const int64_t image[2], patch_plan *plan) {
  *plan = (patch_plan){.dilation = {1, 1}, .stride = {1, 1}};
  LK_TRY(lk_extents_read("kernel_size", &in[0], 2, 1, plan->taps));
  LK_TRY(lk_extents_read("dilation", &in[1], 2, 1, plan->dilation));
  LK_TRY(lk_extents_read("padding", &in[2], 2, 0, plan->padding));
  LK_TRY(lk_extents_read("stride", &in[3], 2, 1, plan->stride));
  for (int i = 0; i < 2; i++) {
    int64_t padded = image[i] + 2 * plan->padding[i], span = (plan->taps[i] - 1) * plan->dilation[i] + 1;
    LK_REQUIRE(plan->taps[i] <= MOST_TAPS, "kernel_size must be at most %d, got %lld", MOST_TAPS,
               (long long)plan->taps[i]);
    LK_REQUIRE(span <= padded, "the kernel spans %lld %s, but the image has only %lld with its padding",
               (long long)span, i == 0 ? "rows" : "columns", (long long)padded);
    plan->count[i] = (padded - span) / plan->stride[i] + 1;
  }
  return LK_OK;
}

/* Adds the padding, or with a sign of -1 removes it. */
static lk_status pad_images(lk_tensor **x, const patch_plan *plan, int sign) {
  int64_t rows = sign * plan->padding[0], columns = sign * plan->padding[1];
  if (rows == 0 && columns == 0) return LK_OK;
  return lk_pad(*x, (lk_sizes){(int64_t[]){columns, columns, rows, rows}, 4, true}, LK_PAD_CONSTANT,
                lk_scalar_integer(0), x);
}

/* Views what one tap of all the patches reads along the rows (axis 0) or the columns. */
static lk_status view_tap(lk_tensor *x, const patch_plan *plan, int axis, int64_t tap, lk_tensor **out) {
  return lk_slice(x, axis - 2, tap * plan->dilation[axis], plan->count[axis], plan->stride[axis], out);
}

/* Gives x a dimension for the taps of one axis, before its last two. */
static lk_status spread_taps(lk_tensor **x, const patch_plan *plan, int axis) {
  LK_AUTO_LIST lk_tensor_list taps = {0};
  LK_TRY(lk_tensor_list_new(plan->taps[axis], &taps));
  for (int64_t tap = 0; tap < taps.count; tap++) LK_TRY(view_tap(*x, plan, axis, tap, &taps.items[tap]));
  return lk_stack(&taps, -3, x);
}

/* Undoes that for an axis of `size`, adding in a fixed order where patches overlap. */
static lk_status add_taps(lk_tensor **x, const patch_plan *plan, int axis, int64_t size) {
  lk_shape shape = (*x)->layout.shape;
  lk_shape_remove(&shape, shape.ndim - 3);
  shape.size[shape.ndim - 2 + axis] = size + 2 * plan->padding[axis];
  LK_AUTO lk_tensor *sum = NULL;
  LK_TRY(lk_full(&shape, lk_scalar_integer(0), (*x)->dtype, (*x)->storage->device, &sum));
  for (int64_t tap = 0; tap < plan->taps[axis]; tap++) {
    LK_AUTO lk_tensor *target = NULL;
    LK_AUTO lk_tensor *values = NULL;
    LK_TRY(view_tap(sum, plan, axis, tap, &target));
    LK_TRY(lk_select(*x, -3, tap, &values));
    LK_TRY(lk_elementwise_in_place(lk_formula_add, (lk_operand[]){LK_TENSOR(target), LK_TENSOR(values)}));
  }
  return lk_tensor_move(&sum, x);
}

#define PATCHES "sizes kernel_size, sizes? dilation, sizes? padding, sizes? stride -> tensor"

/* F.unfold is this op. A tensor's unfold is another, and the names of ops are unique. */
LK_FUNCTIONAL_OP(im2col, "tensor x, " PATCHES,
                 "The patches of images as columns: [batch, channels times kernel elements, patches].") {
  LK_AUTO lk_tensor *y = lk_tensor_retain(in[0].tensor);
  patch_plan plan;
  LK_TRY(lk_channels_check(y, 2));
  LK_TRY(read_plan(in + 1, &y->layout.shape.size[lk_tensor_ndim(y) - 2], &plan));
  LK_TRY(pad_images(&y, &plan, 1));
  for (int axis = 0; axis < 2; axis++) LK_TRY(spread_taps(&y, &plan, axis));
  LK_TRY(lk_flatten(y, -2, -1, &y));
  return lk_flatten(y, -4, -2, &out->tensor);
}

LK_FUNCTIONAL_OP(
    fold, "tensor x, sizes output_size, " PATCHES,
    "Images of output_size, in which the columns of F.unfold are added up where they came from.") {
  lk_tensor *x = in[0].tensor;
  lk_shape shape = x->layout.shape;
  int64_t image[2] = {0};
  patch_plan plan;
  LK_TRY(lk_tensor_check_floating(x));
  LK_TRY(lk_extents_read("output_size", &in[1], 2, 1, image));
  LK_TRY(read_plan(in + 2, image, &plan));
  int64_t taps = plan.taps[0] * plan.taps[1], patches = 0;
  LK_TRY(lk_shape_count(&(lk_shape){2, {plan.count[0], plan.count[1]}}, &patches));
  LK_REQUIRE(taps > 0 && (shape.ndim == 2 || shape.ndim == 3) && shape.size[shape.ndim - 2] % taps == 0 &&
                 shape.size[shape.ndim - 1] == patches,
             "expected shape [batch, channels times %lld, %lld] or the same with no batch, got %s",
             (long long)taps, (long long)patches, LK_SHAPE_TEXT(&shape));
  shape.ndim--;
  shape.size[shape.ndim - 1] /= taps;
  for (int i = 0; i < 4; i++) shape.size[shape.ndim++] = i < 2 ? plan.taps[i] : plan.count[i - 2];
  LK_AUTO lk_tensor *y = NULL;
  LK_TRY(lk_to_wide(x, &y));
  LK_TRY(lk_reshape(y, &shape, &y));
  for (int axis = 1; axis >= 0; axis--) LK_TRY(add_taps(&y, &plan, axis, image[axis]));
  LK_TRY(pad_images(&y, &plan, -1));
  return lk_to_dtype(y, x->dtype, &out->tensor);
}
