/* These ops sample images at the points of a grid, whose coordinates run from -1 to 1 and give the column
 * first. A tap is one of the neighbours of each point along one axis. A sample is the sum of a gather for
 * each combination of taps, times their weights, so autograd gives the gradients. */
#include "autograd/autograd.h"
#include "ops/create.h"
#include "ops/index.h"
#include "ops/join.h"
#include "ops/layer_steps.h"
#include "ops/matmul.h"
#include "ops/pad.h"
#include "ops/slice.h"
#include "ops/view.h"

#include <string.h>

typedef enum sampling_mode { LINEAR, NEAREST, CUBIC } sampling_mode;
typedef enum border_mode { ZEROS, BORDER, REFLECTION } border_mode;

enum { MOST_AXES = 3, MOST_TAPS = 4 };

typedef struct sampler {
  sampling_mode mode;
  border_mode border;
  bool align_corners;
  int axes, taps;
  lk_tensor *pixels; /* [batch, channels, pixels], with a border of zeros in that mode */
  /* These have shape [batch, 1, points]. A weight of 1 may be NULL. */
  lk_tensor *offset[MOST_AXES][MOST_TAPS], *weight[MOST_AXES][MOST_TAPS];
} sampler;

static void release_sampler(sampler *s) {
  lk_tensor_release(s->pixels);
  for (int axis = 0; axis < MOST_AXES; axis++) {
    for (int tap = 0; tap < MOST_TAPS; tap++) {
      lk_tensor_release(s->offset[axis][tap]);
      lk_tensor_release(s->weight[axis][tap]);
    }
  }
}

/* Brings positions, in pixels, inside an axis of this size, unless what lies outside is zero. */
static lk_status confine(const sampler *s, int64_t size, lk_tensor **x) {
  double least = s->align_corners ? 0 : -0.5, span = (double)(size - s->align_corners);
  if (s->border == ZEROS) return LK_OK;
  if (s->border == REFLECTION && span > 0) {
    LK_TRY(LK_UPDATE(add, *x, LK_REAL(span - least)));
    LK_TRY(LK_UPDATE(remainder, *x, LK_REAL(2 * span)));
    LK_TRY(LK_UPDATE(sub, *x, LK_REAL(span)));
    LK_TRY(LK_UPDATE(abs, *x));
    LK_TRY(LK_UPDATE(add, *x, LK_REAL(least)));
  }
  return LK_UPDATE(hard_clamp, *x, LK_INTEGER(0), LK_INTEGER(size - 1));
}

/* Gives a tap's weight, as a polynomial of how far each point lies past the pixel before it. */
static lk_status weigh(const sampler *s, int tap, lk_tensor *fraction, lk_tensor **out) {
  static const double keys[MOST_TAPS][4] = {
      {-0.75, 1.5, -0.75, 0}, {1.25, -2.25, 0, 1}, {-1.25, 1.5, 0.75, 0}, {0.75, -0.75, 0, 0}};
  if (s->mode == LINEAR)
    return tap == 1 ? lk_tensor_share(fraction, out) : LK_APPLY(sub, out, LK_INTEGER(1), LK_TENSOR(fraction));
  LK_TRY(LK_APPLY(add_scaled, out, LK_REAL(keys[tap][1]), LK_TENSOR(fraction), LK_REAL(keys[tap][0])));
  for (int power = 2; power < 4; power++) {
    LK_TRY(LK_UPDATE(mul, *out, LK_TENSOR(fraction)));
    LK_TRY(LK_UPDATE(add, *out, LK_REAL(keys[tap][power])));
  }
  return LK_OK;
}

/* Turns whole positions into offsets in the pixels. A NaN takes the first. */
static lk_status locate(const sampler *s, int64_t size, int64_t stride, lk_tensor **x) {
  int margin = s->border == ZEROS;
  if (s->mode == CUBIC) LK_TRY(confine(s, size, x));
  LK_AUTO lk_tensor *inside = NULL;
  LK_TRY(LK_UPDATE(clamp_max, *x, LK_INTEGER(size - 1 + margin)));
  LK_TRY(LK_APPLY(gt, &inside, LK_TENSOR(*x), LK_INTEGER(-margin)));
  LK_TRY(LK_APPLY(where, x, LK_TENSOR(inside), LK_TENSOR(*x), LK_INTEGER(-margin)));
  LK_TRY(lk_to_dtype(*x, LK_INT64, x));
  return LK_APPLY(add_scaled, x, LK_INTEGER(margin * stride), LK_TENSOR(*x), LK_INTEGER(stride));
}

static lk_status find_taps(sampler *s, int axis, lk_tensor *coordinates, int64_t size, int64_t stride) {
  LK_AUTO lk_tensor *x = NULL;
  LK_AUTO lk_tensor *before = NULL;
  LK_TRY(LK_APPLY(add, &x, LK_TENSOR(coordinates), LK_INTEGER(1)));
  LK_TRY(LK_UPDATE(mul, x, LK_REAL((double)(size - s->align_corners) / 2)));
  if (!s->align_corners) LK_TRY(LK_UPDATE(sub, x, LK_REAL(0.5)));
  if (s->mode != CUBIC) LK_TRY(confine(s, size, &x));
  LK_TRY(lk_detach(x, &before));
  LK_TRY(s->mode == NEAREST ? LK_UPDATE(round, before) : LK_UPDATE(floor, before));
  LK_TRY(LK_UPDATE(sub, x, LK_TENSOR(before)));
  for (int tap = 0; tap < s->taps; tap++) {
    lk_tensor **offset = &s->offset[axis][tap], **weight = &s->weight[axis][tap];
    LK_TRY(LK_APPLY(add, offset, LK_TENSOR(before), LK_INTEGER(tap - (s->mode == CUBIC))));
    LK_TRY(locate(s, size, stride, offset));
    if (s->mode != NEAREST) {
      LK_TRY(weigh(s, tap, x, weight));
    } else if (lk_tensor_requires_grad(x)) { /* its power of 0 is 1, and gives the grid a gradient of zeros */
      LK_TRY(LK_APPLY(pow, weight, LK_TENSOR(x), LK_INTEGER(0)));
    }
  }
  return LK_OK;
}

/* Adds to `sum` the combination of taps that the digits of `number` choose. */
static lk_status add_combination(const sampler *s, int number, lk_tensor **sum) {
  LK_AUTO lk_tensor *y = NULL;
  LK_AUTO lk_tensor *weight = NULL;
  for (int axis = 0; axis < s->axes; axis++, number /= s->taps) {
    lk_tensor *offset = s->offset[axis][number % s->taps], *factor = s->weight[axis][number % s->taps];
    LK_TRY(y ? LK_UPDATE(add, y, LK_TENSOR(offset)) : lk_tensor_share(offset, &y));
    LK_TRY(weight ? LK_UPDATE(mul, weight, LK_TENSOR(factor)) : lk_tensor_share(factor, &weight));
  }
  LK_TRY(lk_expand(y, &(lk_shape){3, {-1, lk_tensor_size(s->pixels, 1), -1}}, &y));
  LK_TRY(lk_gather(s->pixels, 2, y, &y));
  if (weight) LK_TRY(LK_UPDATE(mul, y, LK_TENSOR(weight)));
  return *sum ? LK_UPDATE(add, *sum, LK_TENSOR(y)) : lk_tensor_move(&y, sum);
}

static lk_status choose(const char *what, const char *given, const char *const names[3], int *out) {
  for (*out = 0; *out < 3; ++*out) {
    if (strcmp(given, names[*out]) == 0) return LK_OK;
  }
  return LK_FAIL(LK_ERROR_ARGUMENT, "%s must be \"%s\", \"%s\" or \"%s\", got \"%s\"", what, names[0],
                 names[1], names[2], given);
}

static lk_status read_sampler(const lk_value *in, sampler *s) {
  lk_tensor *x = in[0].tensor, *grid = in[1].tensor;
  const lk_shape *shape = &x->layout.shape, *points = &grid->layout.shape;
  int mode = 0, border = 0;
  LK_TRY(choose("mode", in[2].string, (const char *const[]){"bilinear", "nearest", "bicubic"}, &mode));
  LK_TRY(
      choose("padding_mode", in[3].string, (const char *const[]){"zeros", "border", "reflection"}, &border));
  s->mode = (sampling_mode)mode, s->border = (border_mode)border, s->align_corners = in[4].flag;
  s->axes = shape->ndim - 2, s->taps = mode == NEAREST ? 1 : mode == LINEAR ? 2 : MOST_TAPS;
  LK_TRY(lk_tensor_check_floating(x));
  LK_TRY(lk_tensor_check_same_device(x, grid));
  LK_REQUIRE(x->dtype == grid->dtype, "the input is %s, but the grid is %s; convert one with :to",
             lk_dtype_name(x->dtype), lk_dtype_name(grid->dtype));
  LK_REQUIRE((s->axes == 2 || s->axes == 3) && points->ndim == shape->ndim &&
                 points->size[0] == shape->size[0] && points->size[points->ndim - 1] == s->axes,
             "expected an input of shape [batch, channels, height, width] and a grid of shape [batch, rows, "
             "columns, 2], or both with a depth and 3 coordinates, got %s and %s",
             LK_SHAPE_TEXT(shape), LK_SHAPE_TEXT(points));
  for (int dim = 2; dim < shape->ndim; dim++) {
    LK_REQUIRE(shape->size[dim] >= 1 && shape->size[dim] < 1 << 24,
               "dimension %d of shape %s must have a size from 1 to %d", dim + 1, LK_SHAPE_TEXT(shape),
               (1 << 24) - 1);
  }
  LK_TRY(lk_to_wide(x, &s->pixels));
  if (border == ZEROS) {
    lk_sizes margins = {(int64_t[]){1, 1, 1, 1, 1, 1}, 2 * (int64_t)s->axes, true};
    LK_TRY(lk_pad(s->pixels, margins, LK_PAD_CONSTANT, lk_scalar_integer(0), &s->pixels));
  }
  return lk_flatten(s->pixels, 2, -1, &s->pixels);
}

LK_FUNCTIONAL_OP(grid_sample,
                 "tensor x, tensor grid, string mode = bilinear, string padding_mode = zeros, "
                 "bool align_corners = false -> tensor",
                 "Images or volumes at the grid's points. mode may also be \"nearest\" or \"bicubic\", and "
                 "padding_mode \"border\" or \"reflection\".") {
  __attribute__((cleanup(release_sampler))) sampler s = {0};
  LK_AUTO lk_tensor *points = NULL;
  LK_AUTO lk_tensor *y = NULL;
  LK_TRY(read_sampler(in, &s));
  LK_TRY(lk_to_wide(in[1].tensor, &points));
  LK_TRY(lk_flatten(points, 1, -2, &points));
  LK_TRY(lk_unsqueeze(points, 1, &points));
  lk_shape shape = in[0].tensor->layout.shape;
  int64_t stride = 1;
  int combinations = 1;
  for (int axis = 0; axis < s.axes; axis++, combinations *= s.taps) {
    int dim = shape.ndim - 1 - axis;
    LK_AUTO lk_tensor *coordinates = NULL;
    LK_TRY(lk_select(points, -1, axis, &coordinates));
    LK_TRY(find_taps(&s, axis, coordinates, shape.size[dim], stride));
    stride *= shape.size[dim] + (s.border == ZEROS ? 2 : 0);
    shape.size[dim] = lk_tensor_size(in[1].tensor, dim - 1);
  }
  for (int number = 0; number < combinations; number++) LK_TRY(add_combination(&s, number, &y));
  LK_TRY(lk_reshape(y, &shape, &y));
  return lk_to_dtype(y, in[0].tensor->dtype, &out->tensor);
}

/* Gives the coordinates of the pixels' centres along one dimension, at every point. */
static lk_status centres(const lk_shape *points, int dim, bool align_corners, const lk_tensor *like,
                         lk_tensor **out) {
  int64_t size = points->size[dim];
  LK_TRY(lk_arange(lk_scalar_integer(1 - size), lk_scalar_integer(size), lk_scalar_integer(2), like->dtype,
                   like->storage->device, out));
  LK_TRY(LK_UPDATE(div, *out, LK_INTEGER(LK_MAX(size - align_corners, 1))));
  for (int later = dim + 1; later < points->ndim; later++) LK_TRY(lk_unsqueeze(*out, -1, out));
  return lk_expand(*out, points, out);
}

LK_FUNCTIONAL_OP(affine_grid, "tensor theta, shape size, bool align_corners = false -> tensor",
                 "The grid with which grid_sample applies affine maps, for a result of shape `size`.") {
  lk_shape points = in[1].shape;
  int axes = points.ndim - 2;
  int64_t count = 0;
  LK_TRY(lk_tensor_check_floating(in[0].tensor));
  LK_TRY(lk_shape_count(&points, &count));
  LK_REQUIRE((axes == 2 || axes == 3) && lk_shape_product(&points, 2, points.ndim) > 0,
             "size must be [batch, channels, height, width], or have a depth too, got %s",
             LK_SHAPE_TEXT(&points));
  lk_shape maps = {3, {points.size[0], axes, axes + 1}};
  LK_REQUIRE(lk_shape_equal(&in[0].tensor->layout.shape, &maps), "size %s needs a theta of shape %s, got %s",
             LK_SHAPE_TEXT(&points), LK_SHAPE_TEXT(&maps), LK_SHAPE_TEXT(&in[0].tensor->layout.shape));
  lk_shape_remove(&points, 0);
  lk_shape_remove(&points, 0);
  LK_AUTO lk_tensor *theta = NULL;
  LK_AUTO lk_tensor *y = NULL;
  LK_AUTO_LIST lk_tensor_list columns = {0};
  LK_TRY(lk_to_wide(in[0].tensor, &theta));
  LK_TRY(lk_tensor_list_new(axes + 1, &columns));
  for (int axis = 0; axis < axes; axis++)
    LK_TRY(centres(&points, axes - 1 - axis, in[2].flag, theta, &columns.items[axis]));
  LK_TRY(lk_full(&points, lk_scalar_integer(1), theta->dtype, theta->storage->device, &columns.items[axes]));
  LK_TRY(lk_stack(&columns, -1, &y));
  LK_TRY(lk_flatten(y, 0, -2, &y));
  LK_TRY(lk_transpose(theta, 1, 2, &theta));
  LK_TRY(lk_matmul(y, theta, &y));
  LK_TRY(lk_shape_insert(&points, 0, maps.size[0]));
  LK_TRY(lk_shape_insert(&points, points.ndim, axes));
  LK_TRY(lk_reshape(y, &points, &y));
  return lk_to_dtype(y, in[0].tensor->dtype, &out->tensor);
}
