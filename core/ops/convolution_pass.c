#include "ops/convolution_pass.h"

#include "autograd/differentiable.h"
#include "ops/op.h"
#include "ops/reduce.h"
#include "tensor/copy.h"
#include "tensor/format.h"
#include "tensor/reduce.h"

static lk_kernel kernel = {.name = "convolution"};

/* The node's inputs and saved tensors are numbered as the given ones are. */
enum { ROLES = LK_CONVOLUTION_ROLES, BIAS = LK_CONVOLUTION_BIAS };

static lk_convolution_role third_role(int one, int other) {
  return (lk_convolution_role)(LK_CONVOLUTION_INPUT + LK_CONVOLUTION_WEIGHT + LK_CONVOLUTION_OUTPUT - one -
                               other);
}

static bool is_aligned(const lk_tensor *x) {
  return (uintptr_t)lk_tensor_data(x) % LK_CONVOLUTION_ALIGNMENT == 0;
}

static lk_status prepared(lk_tensor *x, bool channels_last, lk_tensor **out) {
  lk_dtype dtype = lk_kernel_dtype(&kernel, x->storage->device, x->dtype);
  return is_aligned(x) ? lk_tensor_dense_as(x, dtype, channels_last, out)
                       : lk_tensor_duplicate_as(x, dtype, x->storage->device, channels_last, out);
}

static lk_status new_result(const lk_convolution *sizes, lk_convolution_role role, const lk_tensor *like,
                            lk_tensor **out) {
  lk_shape shape = lk_convolution_shape_in(sizes, role, sizes->axes);
  return lk_tensor_new_as(&shape, like->dtype, like->storage->device, sizes->channels_last, out);
}

/* The tensors are prepared, and in order of role. */
static lk_status run(const lk_convolution *sizes, lk_convolution_role written, lk_tensor *const *tensors,
                     lk_tensor *bias) {
  lk_tensor *result = tensors[written];
  if (sizes->batch == 0) return lk_tensor_fill(result, lk_scalar_integer(0));
  bool kernel_adds = bias && written == LK_CONVOLUTION_OUTPUT;
  lk_convolution_arguments arguments = {*sizes, written, .bias = kernel_adds ? lk_tensor_data(bias) : NULL};
  for (int role = 0; role < ROLES; role++) arguments.data[role] = lk_tensor_data(tensors[role]);
  LK_TRY(lk_kernel_run(&kernel, result->storage->device, result->dtype, &arguments));
  if (!bias || kernel_adds) return LK_OK;
  LK_AUTO lk_tensor *column = NULL;
  LK_TRY(lk_tensor_reshaped(bias, &(lk_shape){1 + sizes->axes, {bias->numel, 1, 1, 1}}, &column));
  return lk_tensor_add(result, column);
}

/* Where it can be, a gradient is written where it will stay. The engine's buffers are row-major. */
static lk_status write_gradient(lk_node *node, lk_convolution_role role, lk_tensor *grad, lk_tensor **into) {
  const lk_convolution_pass *pass = node->state;
  lk_convolution_role partner = third_role(role, pass->written);
  LK_AUTO lk_tensor *other = NULL;
  LK_AUTO lk_tensor *spare = NULL;
  bool accumulate = false;
  LK_TRY(prepared(node->saved[partner], pass->sizes.channels_last, &other));
  LK_TRY(pass->sizes.channels_last
             ? new_result(&pass->sizes, role, grad, into)
             : lk_node_gradient_buffer(node, role, grad->dtype, grad->storage->device, into, &accumulate));
  if (accumulate || !is_aligned(*into)) LK_TRY(lk_tensor_new_like(*into, &spare));

  lk_tensor *tensors[ROLES] = {0};
  tensors[pass->written] = grad;
  tensors[partner] = other;
  tensors[role] = spare ? spare : *into;
  LK_TRY(run(&pass->sizes, role, tensors, NULL));
  if (!spare) return LK_OK;
  return accumulate ? lk_tensor_add(*into, spare) : lk_tensor_copy(*into, spare);
}

/* Gives rows of one sum for each channel, which the engine adds up. */
static lk_status bias_gradient(lk_tensor *grad, bool channels_last, lk_tensor **out) {
  const lk_shape *shape = &grad->layout.shape;
  int64_t batch = shape->size[0], channels = shape->size[1], volume = lk_shape_product(shape, 2, shape->ndim);
  lk_layout rows = lk_layout_contiguous(channels_last ? &(lk_shape){2, {batch * volume, channels}}
                                                      : &(lk_shape){3, {batch, channels, volume}});
  rows.offset = grad->layout.offset;
  LK_TRY(lk_tensor_alias(grad, rows, out));
  if (channels_last) return LK_OK;
  LK_TRY(lk_tensor_sum(*out, 1U << 2, 1, out));
  return lk_tensor_reshaped(*out, &(lk_shape){2, {batch, channels}}, out);
}

static lk_status pass_backward(lk_node *node, lk_tensor *const *grad, lk_tensor **into) {
  bool channels_last = ((const lk_convolution_pass *)node->state)->sizes.channels_last;
  LK_AUTO lk_tensor *g = NULL;
  LK_TRY(prepared(grad[0], channels_last, &g));
  for (int role = 0; role < ROLES; role++) {
    if (lk_node_wants(node, role)) LK_TRY(write_gradient(node, role, g, &into[role]));
  }
  return lk_node_wants(node, BIAS) ? bias_gradient(g, channels_last, &into[BIAS]) : LK_OK;
}

static lk_status pass_differentiable_backward(lk_node *node, lk_tensor *const *grad, lk_tensor **into) {
  const lk_convolution_pass *pass = node->state;
  for (int role = 0; role < ROLES; role++) {
    if (!lk_node_wants(node, role)) continue;
    lk_convolution_role partner = third_role(role, pass->written);
    LK_AUTO lk_tensor *other = NULL;
    LK_TRY(lk_node_input(node, partner, node->saved[partner], &other));
    lk_tensor *given[LK_CONVOLUTION_TENSORS] = {0};
    given[pass->written] = grad[0];
    given[partner] = other;
    LK_TRY(lk_convolve((lk_convolution_pass){pass->name, pass->sizes, role}, given, &into[role]));
  }
  if (!lk_node_wants(node, BIAS)) return LK_OK;
  return lk_sum(grad[0], &(lk_dims){1 + pass->sizes.axes, {0, 2, 3, 4}}, false, &into[BIAS]);
}

static lk_status record(const lk_convolution_pass *pass, lk_tensor *const *given, lk_tensor *result) {
  static const lk_node_type type = {"convolution", sizeof *pass, .backward = pass_backward,
                                    .differentiable_backward = pass_differentiable_backward};
  lk_node *node = NULL;
  LK_TRY(lk_node_record(&type, given, LK_CONVOLUTION_TENSORS, result, &node));
  if (!node) return LK_OK;
  node->name = pass->name;
  *(lk_convolution_pass *)node->state = *pass;
  for (int role = 0; role < ROLES; role++) {
    if (given[role] && node->inputs[third_role(role, pass->written)].node)
      LK_TRY(lk_node_save(node, role, given[role]));
  }
  return LK_OK;
}

lk_status lk_convolve(lk_convolution_pass pass, lk_tensor *const given[LK_CONVOLUTION_TENSORS],
                      lk_tensor **out) {
  int one = ((int)pass.written + 1) % ROLES, other = third_role(one, pass.written);
  pass.sizes.channels_last =
      lk_tensor_keeps_channels_last(given[one]) || lk_tensor_keeps_channels_last(given[other]);
  LK_AUTO_LIST lk_tensor_list dense = {0};
  LK_TRY(lk_tensor_list_new(LK_CONVOLUTION_TENSORS, &dense));
  for (int i = 0; i < LK_CONVOLUTION_TENSORS; i++) {
    if (given[i]) LK_TRY(prepared(given[i], i != BIAS && pass.sizes.channels_last, &dense.items[i]));
  }
  lk_tensor **result = &dense.items[pass.written];
  LK_TRY(new_result(&pass.sizes, pass.written, dense.items[one], result));
  LK_TRY(run(&pass.sizes, pass.written, dense.items, dense.items[BIAS]));
  LK_TRY(lk_tensor_cast_keeping_format(result, given[one]->dtype));
  LK_TRY(record(&pass, given, *result));
  return lk_tensor_move(result, out);
}
