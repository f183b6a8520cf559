/* These ops are made of pooling in two dimensions. A line is a plane of one row. A volume is pooled in each
 * of its planes and then across them, which gives the same maxima, positions and means. */
#include "ops/create.h"
#include "ops/index.h"
#include "ops/layer_steps.h"
#include "ops/pooling.h"
#include "ops/view.h"

#include <math.h>

enum { DEPTH, ROWS, COLUMNS, AXES };

/* An input with fewer dimensions uses the last axes. `size` is that of the output if the pool is adaptive. */
typedef struct pool_plan {
  int extents;
  bool takes_maximum, adaptive, ceil_mode, counts_padding;
  int64_t size[AXES], stride[AXES], padding[AXES], dilation[AXES], divisor;
} pool_plan;

static pool_plan plan_for(int extents, bool takes_maximum) {
  return (pool_plan){extents, takes_maximum, .size = {1, 1, 1}, .stride = {1, 1, 1}, .dilation = {1, 1, 1}};
}

static lk_status read_axes(const pool_plan *plan, const char *name, const lk_value *value, int64_t least,
                           int64_t axes[AXES]) {
  return lk_extents_read(name, value, plan->extents, least, axes + AXES - plan->extents);
}

/* Reads kernel_size and stride, which stand together. */
static lk_status read_window(const lk_value *in, pool_plan *plan) {
  LK_TRY(read_axes(plan, "kernel_size", &in[0], 1, plan->size));
  return read_axes(plan, "stride", in[1].given && in[1].sizes.count > 0 ? &in[1] : &in[0], 1, plan->stride);
}

/* Checks in the script's own terms, since the planes that are pooled have other shapes. */
static lk_status check_input(const lk_tensor *x, const pool_plan *plan) {
  LK_TRY(lk_channels_check(x, plan->extents));
  if (!plan->takes_maximum || x->dtype == LK_BOOL) LK_TRY(lk_tensor_check_floating(x));
  for (int axis = AXES - plan->extents; axis < AXES; axis++) {
    int dim = lk_tensor_ndim(x) - AXES + axis;
    int64_t size = lk_tensor_size(x, dim);
    LK_REQUIRE(size >= 1 && size <= INT32_MAX, "dimension %d of shape %s must have a size from 1 to %d",
               dim + 1, LK_SHAPE_TEXT(&x->layout.shape), INT32_MAX);
    int64_t padded = size + 2 * plan->padding[axis], span = (plan->size[axis] - 1) * plan->dilation[axis] + 1;
    LK_REQUIRE(plan->adaptive || span <= padded + (plan->ceil_mode ? plan->stride[axis] - 1 : 0),
               "the kernel spans %lld, but dimension %d of shape %s has only %lld with its padding",
               (long long)span, dim + 1, LK_SHAPE_TEXT(&x->layout.shape), (long long)padded);
  }
  return LK_OK;
}

/* Pools the last two dimensions of x, by the plan's rows and columns. */
static lk_status pool_planes(const pool_plan *plan, lk_tensor **x, lk_tensor **positions) {
  if (plan->adaptive) {
    return plan->takes_maximum ? lk_adaptive_max_pool2d(*x, plan->size + ROWS, x, positions)
                               : lk_adaptive_avg_pool2d(*x, plan->size + ROWS, x);
  }
  lk_window window = {0};
  for (int i = 0; i < 2; i++) {
    window.size[i] = plan->size[ROWS + i];
    window.stride[i] = plan->stride[ROWS + i];
    window.padding[i] = plan->padding[ROWS + i];
    window.dilation[i] = plan->dilation[ROWS + i];
  }
  if (plan->takes_maximum) return lk_max_pool2d(*x, &window, plan->ceil_mode, x, positions);
  return lk_avg_pool2d(*x, &window, plan->ceil_mode, plan->counts_padding, plan->divisor, x);
}

/* Pools [volumes, depth, rows, columns] across its planes, to [volumes, depth, rows * columns]. Positions in
 * planes that had `plane_size` elements become positions in the volume. */
static lk_status pool_depth(const pool_plan *plan, int64_t plane_size, lk_tensor **x, lk_tensor **positions) {
  LK_TRY(lk_flatten(*x, 2, 3, x));
  int64_t width = lk_tensor_size(*x, 2);
  pool_plan across = *plan;
  across.size[ROWS] = plan->size[DEPTH], across.size[COLUMNS] = plan->adaptive ? width : 1;
  across.stride[ROWS] = plan->stride[DEPTH], across.stride[COLUMNS] = 1;
  across.padding[ROWS] = plan->padding[DEPTH], across.padding[COLUMNS] = 0;
  across.dilation[ROWS] = plan->dilation[DEPTH], across.dilation[COLUMNS] = 1;
  across.divisor = plan->divisor != 0;
  LK_AUTO lk_tensor *planes = NULL;
  LK_TRY(pool_planes(&across, x, &planes));
  if (!*positions) return LK_OK;
  LK_TRY(LK_UPDATE(clamp_min, planes, LK_INTEGER(0))); /* a window that meets only padding has -1 */
  LK_TRY(LK_UPDATE(floor_divide, planes, LK_INTEGER(width)));
  LK_TRY(lk_flatten(*positions, 2, 3, positions));
  LK_TRY(lk_gather(*positions, 1, planes, positions));
  return LK_UPDATE(add_scaled, *positions, LK_TENSOR(planes), LK_INTEGER(plane_size));
}

/* `positions_out` is NULL unless they are wanted. The result has a wide dtype. */
static lk_status pool_wide(lk_tensor *x, const pool_plan *plan, lk_tensor **out, lk_tensor **positions_out) {
  LK_TRY(check_input(x, plan));
  lk_shape shape = x->layout.shape;
  int first = shape.ndim - plan->extents, last = shape.ndim - 1;
  lk_shape volumes = {1 + AXES, {lk_shape_product(&shape, 0, first), 1, 1, 1}};
  for (int dim = first; dim <= last; dim++) volumes.size[AXES - last + dim] = shape.size[dim];
  LK_AUTO lk_tensor *y = NULL;
  LK_AUTO lk_tensor *positions = NULL;
  LK_TRY(lk_dtype_is_floating(x->dtype) ? lk_to_wide(x, &y) : lk_to_dtype(x, LK_FLOAT64, &y));
  LK_TRY(lk_reshape(y, &volumes, &y));
  LK_TRY(pool_planes(plan, &y, &positions));
  if (!positions_out) lk_tensor_clear(&positions);
  for (int dim = first; dim <= last; dim++) shape.size[dim] = lk_tensor_size(y, AXES - last + dim);
  if (plan->extents == AXES) {
    if (y->numel > 0 || !plan->adaptive)
      LK_TRY(pool_depth(plan, lk_shape_product(&volumes, 2, 4), &y, &positions));
    shape.size[first] = plan->adaptive ? plan->size[DEPTH] : lk_tensor_size(y, 1);
  }
  if (positions) LK_TRY(lk_reshape(positions, &shape, positions_out));
  return lk_reshape(y, &shape, out);
}

static lk_status pool(lk_tensor *x, const pool_plan *plan, bool wants_positions, lk_results *out) {
  bool is_floating = lk_dtype_is_floating(x->dtype);
  LK_TRY(pool_wide(x, plan, &out->tensor, wants_positions || !is_floating ? &out->second : NULL));
  if (is_floating) return lk_to_dtype(out->tensor, x->dtype, &out->tensor);
  /* Integers are compared as float64, but read from the input, which keeps all their digits. */
  LK_AUTO lk_tensor *values = NULL;
  LK_AUTO lk_tensor *positions = NULL;
  LK_TRY(lk_flatten(x, -plan->extents, -1, &values));
  LK_TRY(lk_flatten(out->second, -plan->extents, -1, &positions));
  LK_TRY(lk_gather(values, -1, positions, &values));
  LK_TRY(lk_reshape(values, &out->second->layout.shape, &out->tensor));
  if (!wants_positions) lk_tensor_clear(&out->second);
  return LK_OK;
}

static lk_status max_pool(int extents, const lk_value *in, lk_results *out) {
  pool_plan plan = plan_for(extents, true);
  plan.ceil_mode = in[5].flag;
  LK_TRY(read_window(in + 1, &plan));
  LK_TRY(read_axes(&plan, "padding", &in[3], 0, plan.padding));
  LK_TRY(read_axes(&plan, "dilation", &in[4], 1, plan.dilation));
  return pool(in[0].tensor, &plan, in[6].flag, out);
}

static lk_status average_pool(int extents, const lk_value *in, lk_results *out) {
  pool_plan plan = plan_for(extents, false);
  plan.ceil_mode = in[4].flag, plan.counts_padding = in[5].flag;
  if (extents == AXES && in[6].given) {
    LK_REQUIRE(in[6].integer != 0, "divisor_override must not be 0");
    plan.divisor = in[6].integer;
  }
  LK_TRY(read_window(in + 1, &plan));
  LK_TRY(read_axes(&plan, "padding", &in[3], 0, plan.padding));
  return pool(in[0].tensor, &plan, false, out);
}

static lk_status adaptive_pool(int extents, bool takes_maximum, const lk_value *in, lk_results *out) {
  pool_plan plan = plan_for(extents, takes_maximum);
  plan.adaptive = true;
  lk_value wanted = in[1];
  int64_t sizes[AXES];
  LK_TRY(lk_channels_check(in[0].tensor, extents));
  if (wanted.sizes.is_list && wanted.sizes.count <= extents) { /* a size that it leaves out is the input's */
    for (int i = 0; i < extents; i++) {
      bool is_given = i < wanted.sizes.count && wanted.sizes.size[i] != -1;
      sizes[i] = is_given ? wanted.sizes.size[i]
                          : lk_tensor_size(in[0].tensor, lk_tensor_ndim(in[0].tensor) - extents + i);
    }
    wanted.sizes = (lk_sizes){sizes, extents, true};
  }
  LK_TRY(read_axes(&plan, "output_size", &wanted, 0, plan.size));
  return pool(in[0].tensor, &plan, takes_maximum && in[2].flag, out);
}

static lk_status power_pool(int extents, const lk_value *in, lk_results *out) {
  double power = in[1].number;
  LK_REQUIRE(power != 0 && !isnan(power), "norm_type must be a number other than 0, got %g", power);
  pool_plan plan = plan_for(extents, isinf(power));
  plan.ceil_mode = in[4].flag, plan.counts_padding = true;
  LK_AUTO lk_tensor *y = NULL;
  LK_TRY(read_window(in + 2, &plan));
  LK_TRY(lk_tensor_check_floating(in[0].tensor));
  LK_TRY(lk_to_wide(in[0].tensor, &y));
  if (isinf(power)) {
    LK_TRY(LK_UPDATE(abs, y));
    if (power < 0) LK_TRY(LK_UPDATE(neg, y));
    LK_TRY(pool_wide(y, &plan, &y, NULL));
    if (power < 0) LK_TRY(LK_UPDATE(neg, y));
  } else {
    LK_TRY(LK_UPDATE(pow, y, LK_REAL(power)));
    LK_TRY(pool_wide(y, &plan, &y, NULL));
    LK_TRY(
        LK_UPDATE(shrink, y, LK_INTEGER(0), LK_INTEGER(0))); /* this stops the root's infinite slope at 0 */
    LK_TRY(LK_UPDATE(mul, y, LK_REAL((double)plan.size[0] * (double)plan.size[1] * (double)plan.size[2])));
    LK_TRY(LK_UPDATE(pow, y, LK_REAL(1 / power)));
  }
  return lk_to_dtype(y, in[0].tensor->dtype, &out->tensor);
}

static lk_status unpooled_shape(int extents, const lk_value *in, lk_shape *shape) {
  pool_plan plan = plan_for(extents, true);
  lk_sizes given = in[5].given ? in[5].sizes : (lk_sizes){0};
  LK_TRY(read_window(in + 2, &plan));
  LK_TRY(read_axes(&plan, "padding", &in[4], 0, plan.padding));
  LK_REQUIRE(!in[5].given || (given.count >= extents && given.count <= extents + 2),
             "output_size must have %d sizes, or be a whole shape, got %lld sizes", extents,
             (long long)given.count);
  for (int axis = AXES - extents; axis < AXES; axis++) {
    int64_t *size = &shape->size[shape->ndim - AXES + axis], stride = plan.stride[axis];
    LK_REQUIRE(*size >= 1 && *size <= INT32_MAX, "each pooled size must be from 1 to %d, got %lld", INT32_MAX,
               (long long)*size);
    int64_t usual = (*size - 1) * stride + plan.size[axis] - 2 * plan.padding[axis];
    *size = in[5].given ? given.size[given.count - AXES + axis] : usual;
    LK_REQUIRE(*size > usual - stride && *size < usual + stride,
               "output_size has %lld where this pool needs from %lld to %lld", (long long)*size,
               (long long)(usual - stride + 1), (long long)(usual + stride - 1));
  }
  return lk_shape_count(shape, &(int64_t){0});
}

static lk_status unpool(int extents, const lk_value *in, lk_results *out) {
  lk_tensor *x = in[0].tensor;
  lk_shape shape = x->layout.shape;
  LK_TRY(lk_channels_check(x, extents));
  LK_REQUIRE(lk_shape_equal(&shape, &in[1].tensor->layout.shape),
             "the input has shape %s, so indices must too, but it has shape %s", LK_SHAPE_TEXT(&shape),
             LK_SHAPE_TEXT(&in[1].tensor->layout.shape));
  LK_TRY(unpooled_shape(extents, in, &shape));
  LK_AUTO lk_tensor *y = NULL;
  LK_AUTO lk_tensor *values = NULL;
  LK_AUTO lk_tensor *positions = NULL;
  LK_TRY(lk_full(&shape, lk_scalar_integer(0), x->dtype, x->storage->device, &y));
  LK_TRY(lk_flatten(y, -extents, -1, &y));
  LK_TRY(lk_flatten(x, -extents, -1, &values));
  LK_TRY(lk_flatten(in[1].tensor, -extents, -1, &positions));
  LK_TRY(lk_scatter(y, -1, positions, LK_TENSOR(values), &y));
  return lk_reshape(y, &shape, &out->tensor);
}

#define WINDOW "sizes kernel_size, sizes? stride, "

#define POOLS(n, where, divisor)                                                                    \
  LK_FUNCTIONAL_OP(max_pool##n##d,                                                                  \
                   "tensor x, " WINDOW "sizes? padding, sizes? dilation, bool ceil_mode = false, "  \
                   "bool return_indices = false -> tensor, tensor?",                                \
                   "max_pool2d for " where ".") {                                                   \
    return max_pool(n, in, out);                                                                    \
  }                                                                                                 \
  LK_FUNCTIONAL_OP(avg_pool##n##d,                                                                  \
                   "tensor x, " WINDOW "sizes? padding, bool ceil_mode = false, "                   \
                   "bool count_include_pad = true" divisor " -> tensor",                            \
                   "avg_pool2d for " where ".") {                                                   \
    return average_pool(n, in, out);                                                                \
  }                                                                                                 \
  LK_FUNCTIONAL_OP(adaptive_max_pool##n##d,                                                         \
                   "tensor x, extents output_size, bool return_indices = false -> tensor, tensor?", \
                   "adaptive_max_pool2d for " where ".") {                                          \
    return adaptive_pool(n, true, in, out);                                                         \
  }                                                                                                 \
  LK_FUNCTIONAL_OP(adaptive_avg_pool##n##d, "tensor x, extents output_size -> tensor",              \
                   "adaptive_avg_pool2d for " where ".") {                                          \
    return adaptive_pool(n, false, in, out);                                                        \
  }

POOLS(1, "[batch, channels, length]", "")
POOLS(3, "[batch, channels, depth, height, width]", ", integer? divisor_override")

#define OTHER_POOLS(n)                                                                                      \
  LK_FUNCTIONAL_OP(lp_pool##n##d, "tensor x, number norm_type, " WINDOW "bool ceil_mode = false -> tensor", \
                   "The root of the sum of the powers in each window.") {                                   \
    return power_pool(n, in, out);                                                                          \
  }                                                                                                         \
  LK_FUNCTIONAL_OP(max_unpool##n##d,                                                                        \
                   "tensor x, tensor indices, " WINDOW "sizes? padding, sizes? output_size -> tensor",      \
                   "Zeros, with the maxima put back where max_pool" #n "d found them.") {                   \
    return unpool(n, in, out);                                                                              \
  }

OTHER_POOLS(1)
OTHER_POOLS(2)
OTHER_POOLS(3)
