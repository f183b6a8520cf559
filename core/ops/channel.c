#include "ops/channel.h"

#include "autograd/differentiable.h"
#include "ops/copy.h"
#include "ops/create.h"
#include "ops/elementwise.h"
#include "ops/op.h"
#include "ops/reduce.h"
#include "tensor/copy.h"
#include "tensor/format.h"

static lk_kernel sums_kernel = {.name = "channel_sums"}, affine_kernel = {.name = "channel_affine"};

lk_status lk_channel_check_input(const lk_tensor *x) {
  LK_TRY(lk_tensor_check_floating(x));
  LK_REQUIRE(lk_tensor_ndim(x) >= 2, "expected shape [batch, channels, ...], got %s",
             LK_SHAPE_TEXT(&x->layout.shape));
  return LK_OK;
}

/* `x` must have channels. */
static lk_channel_sizes sizes_of(const lk_tensor *x, bool channels_last) {
  int64_t channels = lk_tensor_size(x, 1), count = x->numel / channels;
  int64_t outer = channels_last || count == 0 ? count : lk_tensor_size(x, 0);
  return (lk_channel_sizes){outer, channels, count ? count / outer : 1};
}

static lk_status channel_zeros(const lk_tensor *x, lk_tensor **out) {
  return lk_tensor_zeros(&(lk_shape){1, {lk_tensor_size(x, 1)}}, LK_FLOAT64, x->storage->device, out);
}

lk_status lk_channel_row(const lk_tensor *matrix, int row, lk_tensor **out) {
  int64_t channels = lk_tensor_size(matrix, lk_tensor_ndim(matrix) - 1);
  return lk_tensor_alias(matrix, (lk_layout){{1, {channels}}, {1}, matrix->layout.offset + row * channels},
                         out);
}

lk_status lk_channel_prepare(lk_tensor *x, bool channels_last, lk_tensor **out) {
  return lk_tensor_dense_as(x, lk_kernel_dtype(&affine_kernel, x->storage->device, x->dtype), channels_last,
                            out);
}

lk_status lk_channel_run_sums(lk_tensor *x, bool channels_last, lk_channel_sums_arguments arguments) {
  if (lk_tensor_size(x, 1) == 0) return LK_OK;
  arguments.sizes = sizes_of(x, channels_last);
  arguments.input = lk_tensor_data(x);
  return lk_kernel_run(&sums_kernel, x->storage->device, x->dtype, &arguments);
}

lk_status lk_channel_run_affine(lk_tensor *x, bool channels_last, lk_channel_affine_arguments arguments,
                                lk_tensor **out) {
  if (!*out) LK_TRY(lk_tensor_new_as(&x->layout.shape, x->dtype, x->storage->device, channels_last, out));
  if (x->numel == 0) return LK_OK;
  arguments.sizes = sizes_of(x, channels_last);
  arguments.input = lk_tensor_data(x);
  arguments.output = lk_tensor_data(*out);
  return lk_kernel_run(&affine_kernel, x->storage->device, x->dtype, &arguments);
}

lk_status lk_channel_scale_gradient(const lk_node *node, lk_tensor **prepared, bool channels_last,
                                    const double *scale, lk_tensor **out) {
  lk_tensor *g = *prepared;
  if (g->references > 1)
    lk_tensor_clear(
        prepared); /* The engine holds it too, and this reference would stand in the way of its reuse. */
  LK_TRY(lk_node_reuse_gradient(node, g, channels_last, out));
  return lk_channel_run_affine(g, channels_last, (lk_channel_affine_arguments){.scale = scale, .scale_by = 1},
                               out);
}

static lk_status record_channel_sums(lk_tensor *x, lk_tensor **out) {
  lk_dims others = {.count = lk_tensor_ndim(x) - 1};
  for (int i = 1; i < others.count; i++) others.dim[i] = i + 1;
  return lk_sum(x, &others, false, out);
}

lk_status lk_channel_record_sums(lk_tensor *x, lk_tensor *centre, lk_tensor *grad, lk_tensor **sum,
                                 lk_tensor **product) {
  lk_device *device = grad->storage->device;
  LK_AUTO lk_tensor *g = NULL;
  LK_AUTO lk_tensor *ones = NULL;
  LK_TRY(lk_to(grad, lk_dtype_widened(grad->dtype), device, &g));
  LK_TRY(record_channel_sums(g, sum));
  LK_TRY(lk_full(&centre->layout.shape, lk_scalar_integer(1), LK_FLOAT64, device, &ones));
  LK_TRY(lk_to(x, g->dtype, device, product));
  LK_TRY(lk_channel_affine(*product, centre, ones, NULL, product));
  LK_TRY(LK_APPLY(mul, product, LK_TENSOR(*product), LK_TENSOR(g)));
  return record_channel_sums(*product, product);
}

/* The node's state says whether channels are last. It saves the input only if a vector needs a gradient. */
enum { INPUT, CENTRE, SCALE, SHIFT, AFFINE_INPUTS };

/* The shift's gradient must have been found. */
static lk_status centre_gradient(const lk_node *node, lk_tensor *scale, lk_tensor **into) {
  if (!lk_node_wants(node, CENTRE)) return LK_OK;
  LK_TRY(LK_APPLY(mul, &into[CENTRE], LK_TENSOR(into[SHIFT]), LK_TENSOR(scale)));
  return LK_APPLY(neg, &into[CENTRE], LK_TENSOR(into[CENTRE]));
}

static lk_status vector_gradients(lk_node *node, lk_tensor *g, lk_tensor **into) {
  bool channels_last = *(const bool *)node->state;
  LK_AUTO lk_tensor *x = NULL;
  LK_TRY(lk_channel_prepare(node->saved[INPUT], channels_last, &x));
  LK_TRY(lk_tensor_new_like(node->saved[SCALE], &into[SCALE]));
  LK_TRY(lk_tensor_new_like(node->saved[SCALE], &into[SHIFT]));
  lk_channel_sums_arguments arguments = {.of_gradient = true,
                                         .grad = lk_tensor_data(g),
                                         .centre = lk_tensor_data(node->saved[CENTRE]),
                                         .gradients = {.of_weight = {lk_tensor_data(into[SCALE]), LK_FLOAT64},
                                                       .of_bias = {lk_tensor_data(into[SHIFT]), LK_FLOAT64}}};
  LK_TRY(lk_channel_run_sums(x, channels_last, arguments));
  return centre_gradient(node, node->saved[SCALE], into);
}

static lk_status affine_backward(lk_node *node, lk_tensor *const *grad, lk_tensor **into) {
  bool channels_last = *(const bool *)node->state;
  LK_AUTO lk_tensor *g = NULL;
  LK_TRY(lk_channel_prepare(grad[0], channels_last, &g));
  if (node->saved[INPUT]) LK_TRY(vector_gradients(node, g, into));
  if (!lk_node_wants(node, INPUT)) return LK_OK;
  return lk_channel_scale_gradient(node, &g, channels_last, lk_tensor_data(node->saved[SCALE]), &into[INPUT]);
}

static lk_status affine_differentiable_backward(lk_node *node, lk_tensor *const *grad, lk_tensor **into) {
  LK_AUTO lk_tensor *x = NULL;
  LK_AUTO lk_tensor *centre = NULL;
  LK_AUTO lk_tensor *scale = NULL;
  LK_TRY(lk_node_input(node, SCALE, node->saved[SCALE], &scale));
  if (lk_node_wants(node, INPUT)) LK_TRY(lk_channel_affine(grad[0], NULL, scale, NULL, &into[INPUT]));
  if (!node->saved[INPUT]) return LK_OK;
  LK_TRY(lk_node_input(node, INPUT, node->saved[INPUT], &x));
  LK_TRY(lk_node_input(node, CENTRE, node->saved[CENTRE], &centre));
  LK_TRY(lk_channel_record_sums(x, centre, grad[0], &into[SHIFT], &into[SCALE]));
  return centre_gradient(node, scale, into);
}

/* The result is always a copy, so that a running mean may change between a forward and its backward. */
static lk_status channel_vector(const lk_tensor *x, const char *name, lk_tensor *given, lk_tensor **out) {
  if (!given) return channel_zeros(x, out);
  LK_TRY(lk_tensor_check_floating(given));
  LK_TRY(lk_tensor_check_same_device(x, given));
  LK_REQUIRE(lk_tensor_ndim(given) == 1 && given->numel == lk_tensor_size(x, 1),
             "%s has shape %s, but an input of shape %s has %lld channels", name,
             LK_SHAPE_TEXT(&given->layout.shape), LK_SHAPE_TEXT(&x->layout.shape),
             (long long)lk_tensor_size(x, 1));
  return lk_tensor_duplicate(given, LK_FLOAT64, x->storage->device, out);
}

lk_status lk_channel_affine(lk_tensor *x, lk_tensor *centre, lk_tensor *scale, lk_tensor *shift,
                            lk_tensor **out) {
  static const lk_node_type type = {"channel_affine", sizeof(bool), .backward = affine_backward,
                                    .differentiable_backward = affine_differentiable_backward};
  static const char *const names[AFFINE_INPUTS] = {"x", "centre", "scale", "shift"};
  lk_tensor *given[AFFINE_INPUTS] = {x, centre, scale, shift};
  LK_TRY(lk_channel_check_input(x));
  LK_AUTO_LIST lk_tensor_list dense = {0};
  LK_AUTO lk_tensor *y = NULL;
  LK_TRY(lk_tensor_list_new(AFFINE_INPUTS, &dense));
  for (int i = CENTRE; i <= SHIFT; i++) LK_TRY(channel_vector(x, names[i], given[i], &dense.items[i]));
  bool channels_last = lk_tensor_keeps_channels_last(x);
  LK_TRY(lk_channel_prepare(x, channels_last, &dense.items[INPUT]));
  lk_channel_affine_arguments line = {.centre = lk_tensor_data(dense.items[CENTRE]),
                                      .scale = lk_tensor_data(dense.items[SCALE]),
                                      .shift = lk_tensor_data(dense.items[SHIFT]),
                                      .scale_by = 1,
                                      .shift_by = 1};
  LK_TRY(lk_channel_run_affine(dense.items[INPUT], channels_last, line, &y));
  LK_TRY(lk_tensor_cast_keeping_format(&y, x->dtype));

  lk_node *node = NULL;
  LK_TRY(lk_node_record(&type, given, AFFINE_INPUTS, y, &node));
  if (node) {
    *(bool *)node->state = channels_last;
    bool needs_sums = lk_graph_needed(&given[CENTRE], AFFINE_INPUTS - CENTRE);
    LK_TRY(lk_node_save(node, INPUT, needs_sums ? x : NULL));
    LK_TRY(lk_node_save(node, CENTRE, dense.items[CENTRE]));
    LK_TRY(lk_node_save(node, SCALE, dense.items[SCALE]));
  }
  return lk_tensor_move(&y, out);
}

LK_FUNCTIONAL_OP(channel_affine, "tensor x, tensor centre, tensor scale, tensor? shift -> tensor",
                 "(x - centre) * scale + shift, for vectors that run along dimension 2.") {
  return lk_channel_affine(in[0].tensor, in[1].tensor, in[2].tensor, in[3].given ? in[3].tensor : NULL,
                           &out->tensor);
}
