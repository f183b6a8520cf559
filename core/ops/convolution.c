#include "ops/convolution.h"

#include "autograd/graph.h"
#include "kernels/convolution.h"
#include "ops/join.h"
#include "ops/view.h"
#include "ops/window.h"
#include "tensor/copy.h"
#include "tensor/reduce.h"

#include <string.h>

static lk_kernel kernel = {.name = "convolution"};

/* These number the node's inputs and saved tensors, of which the first two are numbered as their roles
 * are. */
enum { INPUT = LK_CONVOLUTION_INPUT, WEIGHT = LK_CONVOLUTION_WEIGHT, BIAS, INPUTS };

static bool is_aligned(const lk_tensor *x) {
  return (uintptr_t)lk_tensor_data(x) % LK_CONVOLUTION_ALIGNMENT == 0;
}

static lk_status prepared(lk_tensor *x, lk_tensor **out) {
  lk_dtype dtype = lk_kernel_dtype(&kernel, x->storage->device, x->dtype);
  return is_aligned(x) ? lk_tensor_dense(x, dtype, out)
                       : lk_tensor_duplicate(x, dtype, x->storage->device, out);
}

/* The tensors are prepared, and in order of role. */
static lk_status run(const lk_convolution *sizes, lk_convolution_role written, lk_tensor *const *tensors,
                     lk_tensor *bias) {
  lk_tensor *result = tensors[written];
  if (sizes->batch == 0) return lk_tensor_fill(result, lk_scalar_integer(0));
  lk_convolution_arguments arguments = {*sizes, written, .bias = bias ? lk_tensor_data(bias) : NULL};
  for (int role = 0; role < LK_CONVOLUTION_ROLES; role++)
    arguments.data[role] = lk_tensor_data(tensors[role]);
  return lk_kernel_run(&kernel, result->storage->device, result->dtype, &arguments);
}

/* The gradient of the input needs the weight, and the other way round. Where it can be, it is written where
 * it will stay. */
static lk_status write_gradient(lk_node *node, lk_convolution_role role, lk_tensor *grad, lk_tensor **into) {
  if (!lk_node_wants(node, role)) return LK_OK;
  int partner = role == LK_CONVOLUTION_INPUT ? WEIGHT : INPUT;
  LK_AUTO lk_tensor *other = NULL;
  LK_AUTO lk_tensor *spare = NULL;
  bool accumulate = false;
  LK_TRY(prepared(node->saved[partner], &other));
  LK_TRY(lk_node_gradient_buffer(node, role, grad->dtype, grad->storage->device, &into[role], &accumulate));
  if (accumulate || !is_aligned(into[role])) LK_TRY(lk_tensor_new_like(into[role], &spare));

  lk_tensor *tensors[LK_CONVOLUTION_ROLES] = {[LK_CONVOLUTION_OUTPUT] = grad};
  tensors[partner] = other;
  tensors[role] = spare ? spare : into[role];
  LK_TRY(run(node->state, role, tensors, NULL));
  if (!spare) return LK_OK;
  return accumulate ? lk_tensor_add(into[role], spare) : lk_tensor_copy(into[role], spare);
}

static lk_status convolution_backward(lk_node *node, lk_tensor *const *grad, lk_tensor **into) {
  LK_AUTO lk_tensor *g = NULL;
  LK_TRY(prepared(grad[0], &g));
  LK_TRY(write_gradient(node, LK_CONVOLUTION_INPUT, g, into));
  LK_TRY(write_gradient(node, LK_CONVOLUTION_WEIGHT, g, into));
  if (!lk_node_wants(node, BIAS)) return LK_OK;

  /* The engine sums these over the batch. */
  LK_AUTO lk_tensor *plane_sums = NULL;
  LK_TRY(lk_tensor_sum(g, 1U << 2 | 1U << 3, 1, &plane_sums));
  return lk_tensor_reshaped(plane_sums, &(lk_shape){2, {lk_tensor_size(g, 0), lk_tensor_size(g, 1)}},
                            &into[BIAS]);
}

static lk_status convolve(const lk_convolution *sizes, lk_tensor *const given[INPUTS], lk_tensor **out) {
  static const lk_node_type type = {"conv2d", sizeof(lk_convolution), .backward = convolution_backward};
  LK_AUTO lk_tensor *x = NULL;
  LK_AUTO lk_tensor *weight = NULL;
  LK_AUTO lk_tensor *bias = NULL;
  LK_AUTO lk_tensor *y = NULL;
  LK_TRY(prepared(given[INPUT], &x));
  LK_TRY(prepared(given[WEIGHT], &weight));
  if (given[BIAS]) LK_TRY(prepared(given[BIAS], &bias));
  lk_shape shape = lk_convolution_shape(sizes, LK_CONVOLUTION_OUTPUT);
  LK_TRY(lk_tensor_new(&shape, x->dtype, x->storage->device, &y));
  LK_TRY(run(sizes, LK_CONVOLUTION_OUTPUT, (lk_tensor *[]){x, weight, y}, bias));
  LK_TRY(lk_tensor_cast(&y, given[INPUT]->dtype));

  lk_node *node = NULL;
  LK_TRY(lk_node_record(&type, given, INPUTS, y, &node));
  if (node) {
    *(lk_convolution *)node->state = *sizes;
    if (node->inputs[WEIGHT].node) LK_TRY(lk_node_save(node, INPUT, given[INPUT]));
    if (node->inputs[INPUT].node) LK_TRY(lk_node_save(node, WEIGHT, given[WEIGHT]));
  }
  return lk_tensor_move(&y, out);
}

static lk_status check_alike(const lk_tensor *x, const char *name, const lk_tensor *other) {
  LK_TRY(lk_tensor_check_same_device(x, other));
  LK_REQUIRE(x->dtype == other->dtype, "the input is %s, but the %s is %s; convert one with :to",
             lk_dtype_name(x->dtype), name, lk_dtype_name(other->dtype));
  return LK_OK;
}

static lk_status check_tensors(const lk_tensor *x, const lk_tensor *weight, const lk_tensor *bias,
                               int64_t groups) {
  const lk_shape *shape = &weight->layout.shape;
  LK_TRY(lk_images_check(x));
  LK_TRY(check_alike(x, "weight", weight));
  LK_REQUIRE(shape->ndim == 4 && weight->numel > 0,
             "the weight must have shape [out_channels, in_channels / groups, height, width] and not be "
             "empty, got %s",
             LK_SHAPE_TEXT(shape));
  LK_REQUIRE(groups > 0 && shape->size[0] % groups == 0,
             "groups must be a positive divisor of the weight's %lld output channels, got %lld",
             (long long)shape->size[0], (long long)groups);
  int64_t channels = lk_tensor_size(x, lk_tensor_ndim(x) - 3), expected = shape->size[1] * groups;
  LK_REQUIRE(channels == expected,
             "an input of shape %s has %lld channels, but a weight of shape %s with groups = %lld needs %lld",
             LK_SHAPE_TEXT(&x->layout.shape), (long long)channels, LK_SHAPE_TEXT(shape), (long long)groups,
             (long long)expected);
  if (!bias) return LK_OK;
  LK_REQUIRE(lk_tensor_ndim(bias) == 1 && bias->numel == shape->size[0],
             "the bias has shape %s, but a weight of shape %s needs [%lld]",
             LK_SHAPE_TEXT(&bias->layout.shape), LK_SHAPE_TEXT(shape), (long long)shape->size[0]);
  return check_alike(x, "bias", bias);
}

/* Kernels pad both sides alike, as cuDNN must. An odd total leaves a last line of zeros to join to `x`. */
static lk_status pad_to_same_size(lk_window *window, lk_tensor **x) {
  for (int i = 0; i < 2; i++) {
    LK_REQUIRE(window->stride[i] == 1, "padding = \"same\" needs a stride of 1, got %lld",
               (long long)window->stride[i]);
    int64_t total = (window->size[i] - 1) * window->dilation[i];
    window->padding[i] = total / 2;
    if (total % 2 == 0) continue;
    LK_AUTO lk_tensor *line = NULL;
    lk_shape shape = (*x)->layout.shape;
    shape.size[2 + i] = 1;
    LK_TRY(lk_tensor_zeros(&shape, (*x)->dtype, (*x)->storage->device, &line));
    LK_TRY(lk_cat(&(lk_tensor_list){(lk_tensor *[]){*x, line}, 2}, 2 + i, x));
  }
  return lk_window_check(window);
}

lk_status lk_conv2d(lk_tensor *x, lk_tensor *weight, lk_tensor *bias, const lk_conv2d_options *options,
                    lk_tensor **out) {
  int64_t groups = options->groups;
  LK_TRY(check_tensors(x, weight, bias, groups));
  lk_window window = {.size = {lk_tensor_size(weight, 2), lk_tensor_size(weight, 3)},
                      .stride = {options->stride[0], options->stride[1]},
                      .padding = {options->padding[0], options->padding[1]},
                      .dilation = {options->dilation[0], options->dilation[1]}};
  LK_TRY(lk_window_check(&window));

  bool batched = lk_tensor_ndim(x) == 4;
  LK_AUTO lk_tensor *images = NULL;
  LK_AUTO lk_tensor *y = NULL;
  lk_axis axes[2];
  LK_TRY(batched ? lk_tensor_share(x, &images) : lk_unsqueeze(x, 0, &images));
  if (options->same) LK_TRY(pad_to_same_size(&window, &images));
  LK_TRY(lk_window_slide(&window, images, false, axes));
  lk_convolution sizes = {.batch = lk_tensor_size(images, 0),
                          .groups = groups,
                          .inputs = lk_tensor_size(weight, 1),
                          .outputs = lk_tensor_size(weight, 0) / groups,
                          .rows = axes[0],
                          .columns = axes[1]};
  LK_TRY(convolve(&sizes, (lk_tensor *[]){images, weight, bias}, &y));
  return batched ? lk_tensor_move(&y, out) : lk_squeeze(y, &(lk_dims){1, {0}}, out);
}

LK_FUNCTIONAL_OP(conv2d,
                 "tensor x, tensor weight, tensor? bias, sizes? stride, padding? padding, sizes? dilation, "
                 "integer groups = 1 -> tensor",
                 "Slides each filter of weight over images. padding may also be \"same\" or \"valid\".") {
  lk_conv2d_options options = {.stride = {1, 1}, .dilation = {1, 1}, .groups = in[6].integer};
  const char *rule = in[4].given ? in[4].sizes.rule : NULL;
  options.same = rule && strcmp(rule, "same") == 0;
  LK_REQUIRE(!rule || options.same || strcmp(rule, "valid") == 0,
             "padding must be a number, a pair, \"same\" or \"valid\", got \"%s\"", rule);
  LK_TRY(lk_pair_read("stride", &in[3], options.stride));
  if (!rule) LK_TRY(lk_pair_read("padding", &in[4], options.padding));
  LK_TRY(lk_pair_read("dilation", &in[5], options.dilation));
  return lk_conv2d(in[0].tensor, in[1].tensor, in[2].given ? in[2].tensor : NULL, &options, &out->tensor);
}
