#include "ops/pooling.h"

#include "autograd/differentiable.h"
#include "kernels/pooling.h"
#include "ops/compose.h"
#include "ops/elementwise.h"
#include "ops/index.h"
#include "ops/random.h"
#include "tensor/copy.h"
#include "tensor/format.h"

static lk_kernel max_kernel = {.name = "max_pool"}, max_backward_kernel = {.name = "max_pool_backward"};
static lk_kernel average_kernel = {.name = "average_pool"},
                 average_backward_kernel = {.name = "average_pool_backward"};

typedef struct pool_state {
  lk_pooling sizes;
  bool channels_last; /* This is the format of the results. */
} pool_state;

/* The CPU's kernels work on one plane at a time, so they get row-major copies. */
static bool kernel_takes_channels_last(const pool_state *state, const lk_tensor *x) {
  return state->channels_last && !x->storage->device->table->host_memory;
}

/* Runs a kernel that reads `x`, and writes planes of another size. The positions are NULL for an average, and
 * a maximum's forward makes them. */
static lk_status run(const pool_state *state, bool backwards, lk_tensor *x, lk_tensor **positions,
                     lk_tensor **out) {
  lk_kernel *kernel = positions ? (backwards ? &max_backward_kernel : &max_kernel)
                                : (backwards ? &average_backward_kernel : &average_kernel);
  lk_device *device = x->storage->device;
  bool channels_last = kernel_takes_channels_last(state, x);
  lk_pooling sizes = state->sizes;
  lk_shape shape = x->layout.shape;
  shape.size[shape.ndim - 2] = backwards ? sizes.rows.input : sizes.rows.output;
  shape.size[shape.ndim - 1] = backwards ? sizes.columns.input : sizes.columns.output;
  sizes.channels = channels_last ? shape.size[1] : 1;
  sizes.planes = channels_last ? shape.size[0] : lk_shape_product(&shape, 0, shape.ndim - 2);
  LK_AUTO lk_tensor *dense = NULL;
  LK_AUTO lk_tensor *y = NULL;
  LK_TRY(lk_tensor_dense_as(x, lk_kernel_dtype(kernel, device, x->dtype), channels_last, &dense));
  LK_TRY(lk_tensor_new_as(&shape, dense->dtype, device, channels_last, &y));
  if (positions && !backwards) LK_TRY(lk_tensor_new_as(&shape, LK_INT64, device, channels_last, positions));
  lk_pooling_arguments arguments = {sizes, lk_tensor_data(backwards ? y : dense),
                                    lk_tensor_data(backwards ? dense : y),
                                    positions ? lk_tensor_data(*positions) : NULL};
  LK_TRY(x->numel > 0 && y->numel > 0 ? lk_kernel_run(kernel, device, y->dtype, &arguments)
                                      : lk_tensor_fill(y, lk_scalar_integer(0)));
  LK_TRY(lk_tensor_dense_as(y, x->dtype, state->channels_last, out));
  (*out)->wants_channels_last = state->channels_last;
  return LK_OK;
}

/* Only a maximum saves anything. With its positions fixed, it is as linear as an average. */
static lk_status spread(const lk_node *node, lk_tensor *grad, lk_tensor **out) {
  lk_tensor *positions = node->saved[0];
  return run(node->state, true, grad, positions ? &positions : NULL, out);
}

static lk_status flat_planes(lk_tensor *x, lk_tensor **out) {
  lk_shape shape = x->layout.shape;
  shape.ndim--;
  shape.size[shape.ndim - 1] *= shape.size[shape.ndim];
  return lk_tensor_reshaped(x, &shape, out);
}

static lk_status pool_again(const lk_node *node, lk_tensor *x, lk_tensor **out) {
  if (!node->saved[0]) return run(node->state, false, x, NULL, out);
  LK_AUTO lk_tensor *values = NULL;
  LK_AUTO lk_tensor *positions = NULL;
  LK_AUTO lk_tensor *is_inside = NULL;
  LK_TRY(flat_planes(x, &values));
  LK_TRY(flat_planes(node->saved[0], &positions));
  LK_TRY(LK_APPLY(ge, &is_inside, LK_TENSOR(positions), LK_INTEGER(0)));
  LK_TRY(LK_APPLY(clamp_min, &positions, LK_TENSOR(positions), LK_INTEGER(0)));
  LK_TRY(lk_gather(values, -1, positions, &values));
  LK_TRY(LK_APPLY(where, &values, LK_TENSOR(is_inside), LK_TENSOR(values), LK_INTEGER(0)));
  return lk_tensor_reshaped(values, &node->saved[0]->layout.shape, out);
}

static lk_status pooling_backward(lk_node *node, lk_tensor *const *grad, lk_tensor **into) {
  return spread(node, grad[0], &into[0]);
}

static lk_status pooling_differentiable_backward(lk_node *node, lk_tensor *const *grad, lk_tensor **into) {
  return lk_node_transpose(node, pool_again, spread, grad[0], &into[0]);
}

static lk_status pool(const char *name, lk_kernel *kernel, lk_tensor *x, lk_pooling sizes, lk_tensor **out,
                      lk_tensor **positions_out) {
  static const lk_node_type type = {"pool2d", sizeof(pool_state), .backward = pooling_backward,
                                    .differentiable_backward = pooling_differentiable_backward};
  pool_state state = {sizes, lk_tensor_keeps_channels_last(x)};
  LK_AUTO lk_tensor *y = NULL;
  LK_AUTO lk_tensor *positions = NULL;
  LK_TRY(run(&state, false, x, kernel == &max_kernel ? &positions : NULL, &y));

  lk_node *node = NULL;
  LK_TRY(lk_node_record(&type, &x, 1, y, &node));
  if (node) {
    node->name = name;
    *(pool_state *)node->state = state;
    LK_TRY(lk_node_save(node, 0, positions));
  }
  if (kernel == &max_kernel) LK_TRY(lk_tensor_move(&positions, positions_out));
  return lk_tensor_move(&y, out);
}

static lk_status slide(const lk_tensor *x, const lk_window *window, bool ceil_mode, lk_pooling *sizes) {
  lk_axis axes[2];
  LK_TRY(lk_images_check(x));
  LK_TRY(lk_window_check(window));
  for (int i = 0; i < 2; i++) {
    LK_REQUIRE(window->padding[i] <= window->size[i] / 2,
               "padding must be at most half of kernel_size, got %lld and %lld",
               (long long)window->padding[i], (long long)window->size[i]);
  }
  LK_TRY(lk_window_slide(window, x, ceil_mode, axes));
  sizes->rows = axes[0];
  sizes->columns = axes[1];
  return LK_OK;
}

static lk_status adapt(const lk_tensor *x, const int64_t size[2], lk_pooling *sizes) {
  LK_TRY(lk_images_check(x));
  LK_TRY(lk_pair_check("output_size", size, 0));
  int ndim = lk_tensor_ndim(x);
  sizes->adaptive = true;
  sizes->rows = (lk_axis){.input = lk_tensor_size(x, ndim - 2), .output = size[0], .dilation = 1};
  sizes->columns = (lk_axis){.input = lk_tensor_size(x, ndim - 1), .output = size[1], .dilation = 1};
  return LK_OK;
}

/* The kernels take only floats, so integers such as a mask's go through float64, which holds 53 bits of them.
 * A window that covers only padding gives the dtype's least value. */
static lk_status max_pool_integers(lk_tensor *x, const lk_window *window, bool ceil_mode, lk_tensor **out,
                                   lk_tensor **positions) {
  static const double least[] = {[LK_UINT8] = 0, [LK_INT32] = INT32_MIN, [LK_INT64] = -0x1p63};
  lk_pooling sizes = {0};
  LK_AUTO lk_tensor *y = NULL;
  LK_TRY(lk_cast(x, LK_FLOAT64, &y));
  LK_TRY(slide(y, window, ceil_mode, &sizes));
  if (x->dtype == LK_INT64) LK_TRY(lk_check_range("an int64 input", y, 1 - 0x1p53, 0x1p53 - 1));
  LK_TRY(pool("max_pool2d", &max_kernel, y, sizes, &y, positions));
  LK_TRY(LK_APPLY(clamp_min, &y, LK_TENSOR(y), LK_REAL(least[x->dtype])));
  return lk_cast(y, x->dtype, out);
}

lk_status lk_max_pool2d(lk_tensor *x, const lk_window *window, bool ceil_mode, lk_tensor **out,
                        lk_tensor **positions) {
  if (lk_dtype_category(x->dtype) == 1) return max_pool_integers(x, window, ceil_mode, out, positions);
  lk_pooling sizes = {0};
  LK_TRY(slide(x, window, ceil_mode, &sizes));
  return pool("max_pool2d", &max_kernel, x, sizes, out, positions);
}

lk_status lk_adaptive_max_pool2d(lk_tensor *x, const int64_t size[2], lk_tensor **out,
                                 lk_tensor **positions) {
  lk_pooling sizes = {0};
  LK_TRY(adapt(x, size, &sizes));
  return pool("adaptive_max_pool2d", &max_kernel, x, sizes, out, positions);
}

lk_status lk_avg_pool2d(lk_tensor *x, const lk_window *window, bool ceil_mode, bool count_include_pad,
                        int64_t divisor, lk_tensor **out) {
  lk_pooling sizes = {.counts_padding = count_include_pad, .divisor = divisor};
  LK_REQUIRE(window->dilation[0] == 1 && window->dilation[1] == 1, "an average's window cannot be dilated");
  LK_TRY(slide(x, window, ceil_mode, &sizes));
  return pool("avg_pool2d", &average_kernel, x, sizes, out, NULL);
}

lk_status lk_adaptive_avg_pool2d(lk_tensor *x, const int64_t size[2], lk_tensor **out) {
  lk_pooling sizes = {0};
  LK_TRY(adapt(x, size, &sizes));
  return pool("adaptive_avg_pool2d", &average_kernel, x, sizes, out, NULL);
}

lk_status lk_dropout2d(lk_tensor *x, double p, lk_tensor **out) {
  lk_shape shape = x->layout.shape;
  LK_REQUIRE(shape.ndim >= 2, "expected shape [batch, channels, ...], got %s", LK_SHAPE_TEXT(&shape));
  if (p == 0 || p == 1) return lk_dropout(x, p, out);
  LK_TRY(lk_tensor_check_floating(x));
  for (int dim = 2; dim < shape.ndim; dim++) shape.size[dim] = 1;
  LK_AUTO lk_tensor *ones = NULL;
  LK_AUTO lk_tensor *scales = NULL;
  LK_TRY(lk_tensor_new(&shape, x->dtype, x->storage->device, &ones));
  LK_TRY(lk_tensor_fill(ones, lk_scalar_integer(1)));
  LK_TRY(lk_dropout(ones, p, &scales));
  return LK_APPLY(mul, out, LK_TENSOR(x), LK_TENSOR(scales));
}

#define WINDOW_PARAMETERS "tensor x, sizes kernel_size, sizes? stride, sizes? padding, "

static lk_status read_window(const lk_value *in, lk_window *window) {
  *window = (lk_window){.dilation = {1, 1}};
  LK_TRY(lk_pair_read("kernel_size", &in[1], window->size));
  LK_TRY(lk_pair_read("stride", in[2].given ? &in[2] : &in[1], window->stride));
  return lk_pair_read("padding", &in[3], window->padding);
}

LK_FUNCTIONAL_OP(max_pool2d,
                 WINDOW_PARAMETERS
                 "sizes? dilation, bool ceil_mode = false, bool return_indices = false -> tensor, tensor?",
                 "The maximum of each window of each plane. The stride is kernel_size unless given.") {
  lk_window window;
  LK_TRY(read_window(in, &window));
  LK_TRY(lk_pair_read("dilation", &in[4], window.dilation));
  LK_TRY(lk_max_pool2d(in[0].tensor, &window, in[5].flag, &out->tensor, &out->second));
  if (!in[6].flag) lk_tensor_clear(&out->second);
  return LK_OK;
}

LK_FUNCTIONAL_OP(avg_pool2d,
                 WINDOW_PARAMETERS
                 "bool ceil_mode = false, bool count_include_pad = true, integer? divisor_override -> tensor",
                 "The mean of each window of each plane. The stride is kernel_size unless given.") {
  lk_window window;
  LK_TRY(read_window(in, &window));
  LK_REQUIRE(!in[6].given || in[6].integer != 0, "divisor_override must not be 0");
  return lk_avg_pool2d(in[0].tensor, &window, in[4].flag, in[5].flag, in[6].given ? in[6].integer : 0,
                       &out->tensor);
}

/* A size that a list leaves out is the input's. Lua cannot tell { 5, nil } from { 5 }. */
static lk_status read_output_size(const lk_value *in, int64_t size[2]) {
  const lk_tensor *x = in[0].tensor;
  lk_sizes given = in[1].sizes;
  if (!given.is_list || given.count > 2) return lk_pair_read("output_size", &in[1], size);
  LK_TRY(lk_images_check(x));
  for (int i = 0; i < 2; i++)
    size[i] =
        i < given.count && given.size[i] != -1 ? given.size[i] : lk_tensor_size(x, lk_tensor_ndim(x) - 2 + i);
  return LK_OK;
}

LK_FUNCTIONAL_OP(adaptive_max_pool2d,
                 "tensor x, extents output_size, bool return_indices = false -> tensor, tensor?",
                 "The maxima of windows that are chosen to give each plane the size asked for.") {
  int64_t size[2] = {0};
  LK_TRY(read_output_size(in, size));
  LK_TRY(lk_adaptive_max_pool2d(in[0].tensor, size, &out->tensor, &out->second));
  if (!in[2].flag) lk_tensor_clear(&out->second);
  return LK_OK;
}

LK_FUNCTIONAL_OP(adaptive_avg_pool2d, "tensor x, extents output_size -> tensor",
                 "The means of windows that are chosen to give each plane the size asked for.") {
  int64_t size[2] = {0};
  LK_TRY(read_output_size(in, size));
  return lk_adaptive_avg_pool2d(in[0].tensor, size, &out->tensor);
}

LK_FUNCTIONAL_OP(dropout2d, "tensor x, number p = 0.5, bool training = true -> tensor",
                 "In training, zeroes each channel with probability p and scales the rest by 1 / (1 - p).") {
  LK_REQUIRE(in[1].number >= 0 && in[1].number <= 1, "p must be from 0 to 1, got %g", in[1].number);
  return lk_dropout2d(in[0].tensor, in[2].flag ? in[1].number : 0, &out->tensor);
}
