#include "ops/pooling.h"

#include "autograd/graph.h"
#include "kernels/pooling.h"
#include "ops/elementwise.h"
#include "ops/random.h"
#include "tensor/copy.h"

static lk_kernel max_kernel = {.name = "max_pool"}, max_backward_kernel = {.name = "max_pool_backward"};
static lk_kernel average_kernel = {.name = "average_pool"},
                 average_backward_kernel = {.name = "average_pool_backward"};

static lk_status run(lk_kernel *kernel, const lk_pooling *sizes, lk_tensor *input, lk_tensor *output,
                     lk_tensor *positions) {

  lk_pooling_arguments arguments = {*sizes, lk_tensor_data(input), lk_tensor_data(output),
                                    positions ? lk_tensor_data(positions) : NULL};
  return lk_kernel_run(kernel, input->storage->device, input->dtype, &arguments);
}

static lk_shape with_plane(const lk_tensor *images, int64_t rows, int64_t columns) {
  lk_shape shape = images->layout.shape;
  shape.size[shape.ndim - 2] = rows;
  shape.size[shape.ndim - 1] = columns;
  return shape;
}

/* Only a maximum saves anything. */
static lk_status pooling_backward(lk_node *node, lk_tensor *const *grad, lk_tensor **into) {
  const lk_pooling *sizes = node->state;
  lk_tensor *positions = node->saved[0];
  lk_shape shape = with_plane(grad[0], sizes->rows.input, sizes->columns.input);
  LK_AUTO lk_tensor *g = NULL;
  LK_TRY(lk_tensor_dense(grad[0], lk_dtype_widened(grad[0]->dtype), &g));
  if (g->numel == 0) return lk_tensor_zeros(&shape, g->dtype, g->storage->device, &into[0]);
  LK_TRY(lk_tensor_new(&shape, g->dtype, g->storage->device, &into[0]));
  return run(positions ? &max_backward_kernel : &average_backward_kernel, sizes, into[0], g, positions);
}

static lk_status pool(const char *name, lk_kernel *kernel, lk_tensor *x, lk_pooling sizes, lk_tensor **out,
                      lk_tensor **positions_out) {
  static const lk_node_type type = {"pool2d", sizeof(lk_pooling), .backward = pooling_backward};
  lk_shape shape = with_plane(x, sizes.rows.output, sizes.columns.output);
  sizes.planes = lk_shape_product(&shape, 0, shape.ndim - 2);
  LK_AUTO lk_tensor *dense = NULL;
  LK_AUTO lk_tensor *y = NULL;
  LK_AUTO lk_tensor *positions = NULL;
  LK_TRY(lk_tensor_dense(x, lk_dtype_widened(x->dtype), &dense));
  LK_TRY(lk_tensor_new(&shape, dense->dtype, x->storage->device, &y));
  if (kernel == &max_kernel) LK_TRY(lk_tensor_new(&shape, LK_INT64, x->storage->device, &positions));
  if (y->numel > 0) LK_TRY(run(kernel, &sizes, dense, y, positions));
  LK_TRY(lk_tensor_cast(&y, x->dtype));

  lk_node *node = NULL;
  LK_TRY(lk_node_record(&type, &x, 1, y, &node));
  if (node) {
    node->name = name;
    *(lk_pooling *)node->state = sizes;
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

lk_status lk_max_pool2d(lk_tensor *x, const lk_window *window, bool ceil_mode, lk_tensor **out,
                        lk_tensor **positions) {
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
