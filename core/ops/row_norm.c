#include "ops/row_norm.h"

#include "autograd/graph.h"
#include "ops/autocast.h"
#include "ops/row_norm_kernel.h"
#include "tensor/copy.h"

#include <float.h>

static lk_kernel forward_kernel = {.name = "row_norm"}, backward_kernel = {.name = "row_norm_backward"};

enum { INPUT, WEIGHT, BIAS, INPUT_COUNT };
enum { STATISTICS = WEIGHT + 1 }; /* saved after the first two inputs */

typedef struct norm {
  lk_shape shape;
  bool centred;
  double eps;
  lk_dtype dtype; /* of the result: the input's, or that widened */
} norm;

static void *data_or_null(const lk_tensor *tensor) { return tensor ? lk_tensor_data(tensor) : NULL; }

/* Makes the inputs dense and of the kernel's dtypes, in `dense`, and describes them. */
static lk_status describe(const norm *how, lk_tensor *const inputs[INPUT_COUNT], lk_tensor_list *dense,
                          lk_row_norm_arguments *out) {
  const lk_tensor *x = inputs[INPUT];
  lk_dtype dtype = lk_kernel_dtype(&forward_kernel, x->storage->device, x->dtype);
  LK_TRY(lk_tensor_list_new(INPUT_COUNT, dense));
  LK_TRY(lk_tensor_dense(inputs[INPUT], dtype, &dense->items[INPUT]));
  for (int i = WEIGHT; i < INPUT_COUNT; i++) {
    if (inputs[i]) LK_TRY(lk_tensor_dense(inputs[i], lk_dtype_widened(dtype), &dense->items[i]));
  }
  int64_t columns = lk_shape_product(&how->shape, 0, how->shape.ndim);
  *out = (lk_row_norm_arguments){.rows = columns ? x->numel / columns : 0,
                                 .columns = columns,
                                 .centred = how->centred,
                                 .eps = how->eps,
                                 .input = lk_tensor_data(dense->items[INPUT]),
                                 .weight = data_or_null(dense->items[WEIGHT]),
                                 .bias = data_or_null(dense->items[BIAS]),
                                 .output_dtype = lk_dtype_promote(dtype, how->dtype)};
  return LK_OK;
}

static lk_status norm_backward(lk_node *node, lk_tensor *const *grad, lk_tensor **into) {
  const norm *how = node->state;
  LK_AUTO_LIST lk_tensor_list dense = {0};
  LK_AUTO lk_tensor *dense_grad = NULL;
  lk_row_norm_arguments arguments;
  LK_TRY(describe(how, (lk_tensor *[]){node->saved[INPUT], node->saved[WEIGHT], NULL}, &dense, &arguments));
  const lk_tensor *x = dense.items[INPUT];
  LK_TRY(lk_tensor_dense(grad[0], arguments.output_dtype, &dense_grad));
  for (int i = 0; i < INPUT_COUNT; i++) {
    if (!lk_node_wants(node, i)) continue;
    lk_dtype dtype = i == INPUT ? x->dtype : lk_dtype_widened(x->dtype);
    LK_TRY((x->numel ? lk_tensor_new : lk_tensor_zeros)(i == INPUT ? &x->layout.shape : &how->shape, dtype,
                                                        x->storage->device, &into[i]));
  }
  if (x->numel == 0) return LK_OK;
  arguments.statistics = lk_tensor_data(node->saved[STATISTICS]);
  arguments.grad = lk_tensor_data(dense_grad);
  arguments.grad_input = data_or_null(into[INPUT]);
  arguments.grad_weight = data_or_null(into[WEIGHT]);
  arguments.grad_bias = data_or_null(into[BIAS]);
  return lk_kernel_run(&backward_kernel, x->storage->device, x->dtype, &arguments);
}

static lk_status check_parameter(const char *name, const lk_tensor *parameter, const lk_tensor *x,
                                 const lk_shape *shape) {
  if (!parameter) return LK_OK;
  LK_TRY(lk_tensor_check_same_device(x, parameter));
  LK_REQUIRE(lk_shape_equal(&parameter->layout.shape, shape),
             "the %s has shape %s, but normalized_shape is %s", name, LK_SHAPE_TEXT(&parameter->layout.shape),
             LK_SHAPE_TEXT(shape));
  LK_REQUIRE(parameter->dtype == x->dtype || parameter->dtype == lk_dtype_widened(x->dtype),
             "the input is %s, but the %s is %s; convert one with :to", lk_dtype_name(x->dtype), name,
             lk_dtype_name(parameter->dtype));
  return LK_OK;
}

static lk_status check(const norm *how, lk_tensor *const inputs[INPUT_COUNT]) {
  const lk_tensor *x = inputs[INPUT];
  const lk_shape *shape = &how->shape;
  LK_TRY(lk_tensor_check_floating(x));
  LK_REQUIRE(how->eps >= 0, "eps cannot be negative, got %g", how->eps);
  LK_REQUIRE(shape->ndim > 0, "normalized_shape needs at least one size");
  int leading = lk_tensor_ndim(x) - shape->ndim;
  bool fits = leading >= 0;
  for (int d = 0; fits && d < shape->ndim; d++) fits = lk_tensor_size(x, leading + d) == shape->size[d];
  LK_REQUIRE(fits, "the input has shape %s, which does not end with normalized_shape, %s",
             LK_SHAPE_TEXT(&x->layout.shape), LK_SHAPE_TEXT(shape));
  LK_TRY(check_parameter("weight", inputs[WEIGHT], x, shape));
  return check_parameter("bias", inputs[BIAS], x, shape);
}

static lk_status normalise(const norm *how, lk_tensor *const inputs[INPUT_COUNT], lk_tensor **out) {
  static const lk_node_type type = {"layer_norm", sizeof(norm), .backward = norm_backward};
  LK_TRY(check(how, inputs));
  lk_device *device = inputs[INPUT]->storage->device;
  LK_AUTO_LIST lk_tensor_list dense = {0};
  LK_AUTO lk_tensor *statistics = NULL;
  LK_AUTO lk_tensor *y = NULL;
  lk_row_norm_arguments arguments;
  LK_TRY(describe(how, inputs, &dense, &arguments));
  LK_TRY(lk_tensor_new(&(lk_shape){2, {arguments.rows, 2}}, LK_FLOAT64, device, &statistics));
  LK_TRY(lk_tensor_new(&inputs[INPUT]->layout.shape, arguments.output_dtype, device, &y));
  if (y->numel > 0) {
    arguments.statistics = lk_tensor_data(statistics);
    arguments.output = lk_tensor_data(y);
    LK_TRY(lk_kernel_run(&forward_kernel, device, dense.items[INPUT]->dtype, &arguments));
  }
  LK_TRY(lk_tensor_cast(&y, how->dtype));

  lk_node *node = NULL;
  LK_TRY(lk_node_record(&type, inputs, INPUT_COUNT, y, &node));
  if (node) {
    *(norm *)node->state = *how;
    if (!how->centred) node->name = "rms_norm";
    LK_TRY(lk_node_save(node, INPUT, inputs[INPUT]));
    LK_TRY(lk_node_save(node, WEIGHT, inputs[WEIGHT]));
    LK_TRY(lk_node_save(node, STATISTICS, statistics));
  }
  return lk_tensor_move(&y, out);
}

lk_status lk_layer_norm(lk_tensor *x, const lk_shape *shape, lk_tensor *weight, lk_tensor *bias, double eps,
                        lk_tensor **out) {
  return normalise(&(norm){*shape, true, eps, x->dtype}, (lk_tensor *[]){x, weight, bias}, out);
}

lk_status lk_rms_norm(lk_tensor *x, const lk_shape *shape, lk_tensor *weight, double eps, lk_tensor **out) {
  return normalise(&(norm){*shape, false, eps, x->dtype}, (lk_tensor *[]){x, weight, NULL}, out);
}

LK_FUNCTIONAL_OP(
    layer_norm,
    "tensor input, shape normalized_shape, tensor? weight, tensor? bias, number eps = 1e-5 -> tensor",
    "Brings the last dimensions to mean 0 and variance 1, and then applies weight and bias.") {
  norm how = {in[1].shape, true, in[4].number, lk_autocast_widened(in[0].tensor->dtype)};
  return normalise(&how, (lk_tensor *[]){in[0].tensor, in[2].tensor, in[3].tensor}, &out->tensor);
}

LK_FUNCTIONAL_OP(rms_norm, "tensor input, shape normalized_shape, tensor? weight, number? eps -> tensor",
                 "Brings the last dimensions to a mean square of 1, and then applies weight.") {
  double usual_eps = in[0].tensor->dtype == LK_FLOAT64 ? DBL_EPSILON : FLT_EPSILON;
  norm how = {in[1].shape, false, in[3].given ? in[3].number : usual_eps,
              lk_autocast_widened(in[0].tensor->dtype)};
  return normalise(&how, (lk_tensor *[]){in[0].tensor, in[2].tensor, NULL}, &out->tensor);
}
