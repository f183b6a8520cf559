#include "ops/row_norm.h"

#include "kernels/row_norm.h"
#include "ops/arithmetic.h"
#include "ops/autocast.h"
#include "ops/differentiable.h"
#include "tensor/copy.h"

#include <float.h>

static lk_kernel forward_kernel = {.name = "row_norm"}, backward_kernel = {.name = "row_norm_backward"};

enum { INPUT, WEIGHT, BIAS, ADDEND, INPUT_COUNT };
enum {
  STATISTICS = WEIGHT + 1
}; /* saved after the first two inputs. With an addend, the sum stands for the first */
enum { RESULT, SUM };

typedef struct norm {
  lk_shape shape;
  bool centred;
  double eps;
  lk_dtype dtype; /* of the result */
  lk_dtype addend_dtype;
} norm;

static void *data_or_null(const lk_tensor *tensor) { return tensor ? lk_tensor_data(tensor) : NULL; }

/* The dtype in which the kernel for `own` reads or writes another operand. */
static lk_dtype operand_dtype(const lk_device *device, lk_dtype own, lk_dtype wanted) {
  lk_dtype wide = lk_dtype_widened(own);
  return lk_dtype_widened(wanted) == wide ? lk_kernel_dtype(&forward_kernel, device, wanted) : wide;
}

/* Makes the inputs dense and of the kernel's dtypes, in `dense`, and describes them. */
static lk_status describe(const norm *how, lk_tensor *const inputs[INPUT_COUNT], lk_tensor_list *dense,
                          lk_row_norm_arguments *out) {
  const lk_tensor *x = inputs[INPUT];
  lk_dtype dtype = lk_kernel_dtype(&forward_kernel, x->storage->device, x->dtype);
  lk_dtype addend_dtype = operand_dtype(x->storage->device, dtype, how->addend_dtype);
  LK_TRY(lk_tensor_list_new(INPUT_COUNT, dense));
  LK_TRY(lk_tensor_dense(inputs[INPUT], dtype, &dense->items[INPUT]));
  for (int i = WEIGHT; i < INPUT_COUNT; i++) {
    if (inputs[i])
      LK_TRY(
          lk_tensor_dense(inputs[i], i == ADDEND ? addend_dtype : lk_dtype_widened(dtype), &dense->items[i]));
  }
  int64_t columns = lk_shape_product(&how->shape, 0, how->shape.ndim);
  *out = (lk_row_norm_arguments){.rows = columns ? x->numel / columns : 0,
                                 .columns = columns,
                                 .centred = how->centred,
                                 .eps = how->eps,
                                 .input = lk_tensor_data(dense->items[INPUT]),
                                 .weight = data_or_null(dense->items[WEIGHT]),
                                 .bias = data_or_null(dense->items[BIAS]),
                                 .output_dtype = operand_dtype(x->storage->device, dtype, how->dtype),
                                 .addend_dtype = addend_dtype,
                                 .addend = data_or_null(dense->items[ADDEND])};
  return LK_OK;
}

/* The kernel only overwrites, so a parameter's first gradient goes where it will stay, and a later one is
 * added to that. `*home` is NULL unless it must be. */
static lk_status parameter_gradient(lk_node *node, int input, const lk_tensor *x, lk_tensor **out,
                                    lk_tensor **home) {
  bool accumulate = false;
  LK_TRY(
      lk_node_gradient_buffer(node, input, lk_dtype_widened(x->dtype), x->storage->device, out, &accumulate));
  if (!accumulate) return LK_OK;
  lk_tensor_move(out, home);
  return lk_tensor_new_like(*home, out);
}

static lk_status norm_backward(lk_node *node, lk_tensor *const *grad, lk_tensor **into) {
  const norm *how = node->state;
  bool adds = node->output_count > SUM;
  if (!grad[RESULT]) {
    lk_tensor_share(grad[SUM], &into[INPUT]);
    return lk_tensor_share(grad[SUM], &into[ADDEND]);
  }
  LK_AUTO_LIST lk_tensor_list dense = {0};
  LK_AUTO_LIST lk_tensor_list homes = {0};
  LK_AUTO lk_tensor *dense_grad = NULL;
  LK_AUTO lk_tensor *grad_sum = NULL;
  lk_row_norm_arguments arguments;
  LK_TRY(
      describe(how, (lk_tensor *[INPUT_COUNT]){node->saved[INPUT], node->saved[WEIGHT]}, &dense, &arguments));
  const lk_tensor *x = dense.items[INPUT];
  LK_TRY(lk_tensor_dense(grad[RESULT], arguments.output_dtype, &dense_grad));
  if (adds && grad[SUM]) LK_TRY(lk_tensor_dense(grad[SUM], x->dtype, &grad_sum));
  LK_TRY(lk_tensor_list_new(INPUT_COUNT, &homes));
  lk_dtype wide = lk_dtype_widened(x->dtype), dtypes[] = {x->dtype, wide, wide, arguments.addend_dtype};
  for (int i = 0; i < INPUT_COUNT; i++) {
    if (!lk_node_wants(node, i) && !(i == INPUT && lk_node_wants(node, ADDEND))) continue;
    bool is_parameter = i == WEIGHT || i == BIAS;
    if (is_parameter && x->numel > 0) {
      LK_TRY(parameter_gradient(node, i, x, &into[i], &homes.items[i]));
      continue;
    }
    const lk_shape *shape = is_parameter ? &how->shape : &x->layout.shape;
    LK_TRY((x->numel ? lk_tensor_new : lk_tensor_zeros)(shape, dtypes[i], x->storage->device, &into[i]));
  }
  if (x->numel == 0) return LK_OK;
  arguments.statistics = lk_tensor_data(node->saved[STATISTICS]);
  arguments.grad = lk_tensor_data(dense_grad);
  arguments.grad_sum = data_or_null(grad_sum);
  arguments.grad_input = data_or_null(into[INPUT]);
  arguments.grad_weight = data_or_null(into[WEIGHT]);
  arguments.grad_bias = data_or_null(into[BIAS]);
  arguments.grad_addend = data_or_null(into[ADDEND]);
  LK_TRY(lk_kernel_run(&backward_kernel, x->storage->device, x->dtype, &arguments));
  for (int i = WEIGHT; i <= BIAS; i++) {
    if (homes.items[i]) LK_TRY(lk_tensor_add(homes.items[i], into[i]));
  }
  return LK_OK;
}

static lk_status norm_differentiable(lk_node *node, lk_tensor *const *grad, lk_tensor **into) {
  const norm *how = node->state;
  bool adds = node->output_count > SUM, wants_x = lk_node_wants(node, INPUT) || lk_node_wants(node, ADDEND);
  LK_AUTO lk_tensor *x = NULL;
  LK_AUTO lk_tensor *weight = NULL;
  LK_TRY(adds ? lk_node_output(node, SUM, node->saved[INPUT], &x)
              : lk_node_input(node, INPUT, node->saved[INPUT], &x));
  LK_TRY(lk_node_input(node, WEIGHT, node->saved[WEIGHT], &weight));
  if (grad[RESULT]) {
    lk_row_norm_call call = {x, weight, how->shape.ndim, how->centred, how->eps};
    LK_TRY(lk_row_norm_gradients(&call, grad[RESULT], wants_x ? &into[INPUT] : NULL,
                                 lk_node_wants(node, WEIGHT) ? &into[WEIGHT] : NULL));
    lk_tensor_share(grad[RESULT], &into[BIAS]);
  }
  if (adds && grad[SUM] && wants_x) {
    LK_TRY(into[INPUT] ? LK_APPLY(add, &into[INPUT], LK_TENSOR(into[INPUT]), LK_TENSOR(grad[SUM]))
                       : lk_tensor_share(grad[SUM], &into[INPUT]));
  }
  return lk_tensor_share(into[INPUT], &into[ADDEND]);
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
  LK_REQUIRE(lk_dtype_is_floating(how->dtype), "dtype must be floating-point, got %s",
             lk_dtype_name(how->dtype));
  LK_REQUIRE(shape->ndim > 0, "normalized_shape needs at least one size");
  int leading = lk_tensor_ndim(x) - shape->ndim;
  bool fits = leading >= 0;
  for (int d = 0; fits && d < shape->ndim; d++) fits = lk_tensor_size(x, leading + d) == shape->size[d];
  LK_REQUIRE(fits, "the input has shape %s, which does not end with normalized_shape, %s",
             LK_SHAPE_TEXT(&x->layout.shape), LK_SHAPE_TEXT(shape));
  LK_TRY(check_parameter("weight", inputs[WEIGHT], x, shape));
  return check_parameter("bias", inputs[BIAS], x, shape);
}

static lk_status record(const norm *how, lk_tensor *const inputs[INPUT_COUNT], lk_tensor *statistics,
                        lk_tensor *y, lk_tensor *sum) {
  static const lk_node_type type = {"layer_norm", sizeof(norm), .backward = norm_backward,
                                    .differentiable_backward = norm_differentiable};
  if (!lk_graph_needed(inputs, INPUT_COUNT)) return LK_OK;
  lk_node *node = NULL;
  LK_TRY(lk_node_new(&type, inputs, INPUT_COUNT, sum ? 2 : 1, &node));
  lk_node_attach(node, RESULT, y);
  if (sum && (node->inputs[INPUT].node || node->inputs[ADDEND].node)) lk_node_attach(node, SUM, sum);
  lk_node_release(node);
  *(norm *)node->state = *how;
  if (!how->centred) node->name = "rms_norm";
  LK_TRY(lk_node_save(node, INPUT, sum ? sum : inputs[INPUT]));
  LK_TRY(lk_node_save(node, WEIGHT, inputs[WEIGHT]));
  return lk_node_save(node, STATISTICS, statistics);
}

/* With an addend, the input must be of a widened dtype. `sum` takes their sum, and is NULL without one. */
static lk_status normalise(const norm *how, lk_tensor *const inputs[INPUT_COUNT], lk_tensor **out,
                           lk_tensor **sum) {
  LK_TRY(check(how, inputs));
  lk_device *device = inputs[INPUT]->storage->device;
  LK_AUTO_LIST lk_tensor_list dense = {0};
  LK_AUTO lk_tensor *statistics = NULL;
  LK_AUTO lk_tensor *y = NULL;
  lk_row_norm_arguments arguments;
  LK_TRY(describe(how, inputs, &dense, &arguments));
  LK_TRY(lk_tensor_new(&(lk_shape){2, {arguments.rows, 2}}, LK_FLOAT64, device, &statistics));
  LK_TRY(lk_tensor_new(&inputs[INPUT]->layout.shape, arguments.output_dtype, device, &y));
  if (sum) LK_TRY(lk_tensor_new_like(inputs[INPUT], sum));
  if (y->numel > 0) {
    arguments.statistics = lk_tensor_data(statistics);
    arguments.output = lk_tensor_data(y);
    arguments.sum = sum ? lk_tensor_data(*sum) : NULL;
    LK_TRY(lk_kernel_run(&forward_kernel, device, dense.items[INPUT]->dtype, &arguments));
  }
  LK_TRY(lk_tensor_cast(&y, how->dtype));
  LK_TRY(record(how, inputs, statistics, y, sum ? *sum : NULL));
  return lk_tensor_move(&y, out);
}

lk_status lk_layer_norm(lk_tensor *x, const lk_shape *shape, lk_tensor *weight, lk_tensor *bias, double eps,
                        lk_tensor **out) {
  return normalise(&(norm){*shape, true, eps, x->dtype}, (lk_tensor *[INPUT_COUNT]){x, weight, bias}, out,
                   NULL);
}

lk_status lk_rms_norm(lk_tensor *x, const lk_shape *shape, lk_tensor *weight, double eps, lk_tensor **out) {
  return normalise(&(norm){*shape, false, eps, x->dtype}, (lk_tensor *[INPUT_COUNT]){x, weight}, out, NULL);
}

/* The two ops share this body. `options` are their last two parameters, residual and dtype. */
static lk_status call(norm how, lk_tensor *x, lk_tensor *weight, lk_tensor *bias, const lk_value *options,
                      lk_results *out) {
  lk_tensor *residual = options[0].tensor;
  lk_dtype summed = residual ? lk_dtype_promote(x->dtype, residual->dtype) : x->dtype;
  how.dtype = options[1].given ? options[1].dtype : lk_autocast_widened(summed);
  how.addend_dtype = x->dtype;
  if (!residual) return normalise(&how, (lk_tensor *[INPUT_COUNT]){x, weight, bias}, &out->tensor, NULL);

  LK_TRY(lk_tensor_check_same_device(x, residual));
  LK_REQUIRE(lk_shape_equal(&x->layout.shape, &residual->layout.shape),
             "the input has shape %s, but the residual has shape %s", LK_SHAPE_TEXT(&x->layout.shape),
             LK_SHAPE_TEXT(&residual->layout.shape));
  if (residual->dtype == lk_dtype_widened(summed)) {
    LK_AUTO lk_tensor *sum = NULL;
    LK_TRY(normalise(&how, (lk_tensor *[]){residual, weight, bias, x}, &out->tensor, &sum));
    return lk_tensor_move(&sum, &out->second);
  }
  /* A 16-bit sum must be rounded before it is normalised, which the kernels do not do. */
  LK_TRY(LK_APPLY(add, &out->second, LK_TENSOR(x), LK_TENSOR(residual)));
  return normalise(&how, (lk_tensor *[INPUT_COUNT]){out->second, weight, bias}, &out->tensor, NULL);
}

LK_FUNCTIONAL_OP(
    layer_norm,
    "tensor input, shape normalized_shape, tensor? weight, tensor? bias, number eps = 1e-5, *, "
    "tensor? residual, dtype? dtype -> tensor, tensor?",
    "Brings the last dimensions to mean 0 and variance 1, and then applies weight and bias. A residual is "
    "added first, and that sum is the second result.") {
  return call((norm){in[1].shape, true, in[4].number}, in[0].tensor, in[2].tensor, in[3].tensor, in + 5, out);
}

LK_FUNCTIONAL_OP(
    rms_norm,
    "tensor input, shape normalized_shape, tensor? weight, number? eps, *, tensor? residual, "
    "dtype? dtype -> tensor, tensor?",
    "Brings the last dimensions to a mean square of 1, and then applies weight. A residual is added "
    "first, and that sum is the second result.") {
  double usual_eps = in[0].tensor->dtype == LK_FLOAT64 ? DBL_EPSILON : FLT_EPSILON;
  norm how = {in[1].shape, false, in[3].given ? in[3].number : usual_eps};
  return call(how, in[0].tensor, in[2].tensor, NULL, in + 4, out);
}
