#include "ops/loss.h"

#include "autograd/graph.h"
#include "ops/autocast.h"
#include "ops/copy.h"
#include "ops/elementwise.h"
#include "ops/loss_kernel.h"
#include "ops/reduce.h"
#include "ops/softmax.h"
#include "ops/view.h"
#include "tensor/copy.h"

#include <string.h>

static lk_kernel forward_kernel = {.name = "cross_entropy"},
                 backward_kernel = {.name = "cross_entropy_backward"};

static lk_status reduce(lk_tensor *losses, lk_loss_reduction reduction, lk_tensor **out) {
  if (reduction == LK_LOSS_NONE) return lk_tensor_share(losses, out);
  return (reduction == LK_LOSS_MEAN ? lk_mean : lk_sum)(losses, NULL, false, out);
}

/* What both kernels read. NORMS ends with the divisor. */
enum { LOGITS, TARGET, WEIGHT, NORMS, OPERAND_COUNT };

typedef struct cross_entropy_state {
  int64_t ignore_index;
  double smoothing;
  lk_loss_reduction reduction;
  lk_dtype dtype; /* of the result: the logits', or that widened */
} cross_entropy_state;

static lk_cross_entropy_arguments describe(lk_tensor *const *operands, const cross_entropy_state *state) {
  const lk_tensor *logits = operands[LOGITS];
  int64_t rows = operands[TARGET]->numel;
  char *norms = lk_tensor_data(operands[NORMS]);
  return (lk_cross_entropy_arguments){.rows = rows,
                                      .classes = lk_tensor_size(logits, lk_tensor_ndim(logits) - 1),
                                      .ignore_index = state->ignore_index,
                                      .logits = lk_tensor_data(logits),
                                      .target = lk_tensor_data(operands[TARGET]),
                                      .weight = operands[WEIGHT] ? lk_tensor_data(operands[WEIGHT]) : NULL,
                                      .smoothing = state->smoothing,
                                      .averages = state->reduction == LK_LOSS_MEAN,
                                      .norms = norms,
                                      .divisor = norms +
                                                 LK_ROW_NORMS * rows * lk_dtype_size(operands[NORMS]->dtype)};
}

static lk_status cross_entropy_backward(lk_node *node, lk_tensor *const *grad, lk_tensor **into) {
  const cross_entropy_state *state = node->state;
  const lk_tensor *logits = node->saved[LOGITS];
  LK_AUTO lk_tensor *dense = NULL;
  LK_TRY(lk_tensor_dense(grad[0], lk_dtype_widened(logits->dtype), &dense));
  LK_TRY(lk_tensor_new_like(logits, &into[0]));
  lk_cross_entropy_arguments arguments = describe(node->saved, state);
  arguments.grad = lk_tensor_data(dense);
  arguments.grad_stride = state->reduction == LK_LOSS_NONE;
  arguments.grad_logits = lk_tensor_data(into[0]);
  return lk_kernel_run(&backward_kernel, logits->storage->device, logits->dtype, &arguments);
}

/* The classes are the last dimension here. */
static lk_status from_labels(lk_tensor *logits, lk_tensor *target, lk_tensor *weight,
                             const cross_entropy_state *state, lk_tensor **out) {
  static const lk_node_type type = {"cross_entropy", sizeof *state, .backward = cross_entropy_backward};
  lk_device *device = logits->storage->device;
  lk_dtype dtype = lk_kernel_dtype(&forward_kernel, device, logits->dtype), wide = lk_dtype_widened(dtype);
  LK_AUTO_LIST lk_tensor_list operands = {0};
  LK_AUTO lk_tensor *losses = NULL;
  LK_AUTO lk_tensor *total = NULL;
  LK_TRY(lk_tensor_list_new(OPERAND_COUNT, &operands));
  LK_TRY(lk_tensor_dense(logits, dtype, &operands.items[LOGITS]));
  LK_TRY(lk_tensor_dense(target, LK_INT64, &operands.items[TARGET]));
  if (weight) LK_TRY(lk_tensor_dense(weight, wide, &operands.items[WEIGHT]));
  LK_TRY(lk_tensor_new(&(lk_shape){1, {LK_ROW_NORMS * target->numel + 1}}, wide, device,
                       &operands.items[NORMS]));
  LK_TRY(lk_tensor_new(&target->layout.shape, wide, device, &losses));
  LK_TRY(lk_tensor_new(&(lk_shape){0}, wide, device, &total));

  lk_cross_entropy_arguments arguments = describe(operands.items, state);
  arguments.losses = lk_tensor_data(losses);
  arguments.total = lk_tensor_data(total);
  LK_TRY(lk_kernel_run(&forward_kernel, device, dtype, &arguments));

  lk_tensor **result = state->reduction == LK_LOSS_NONE ? &losses : &total;
  lk_node *node = NULL;
  LK_TRY(lk_tensor_cast(result, state->dtype));
  LK_TRY(lk_node_record(&type, &logits, 1, *result, &node));
  if (node) *(cross_entropy_state *)node->state = *state;
  for (int i = 0; node && i < OPERAND_COUNT; i++) LK_TRY(lk_node_save(node, i, operands.items[i]));
  return lk_tensor_move(result, out);
}

static lk_status from_probabilities(lk_tensor *logits, lk_tensor *target, lk_tensor *weight, double smoothing,
                                    lk_loss_reduction reduction, lk_tensor **out) {
  LK_AUTO lk_tensor *terms = NULL;
  LK_AUTO lk_tensor *smoothed = lk_tensor_retain(target);
  if (smoothing > 0 && target->numel > 0) {
    double share = smoothing / (double)lk_tensor_size(target, lk_tensor_ndim(target) - 1);
    LK_TRY(LK_APPLY(add_scaled, &smoothed, LK_REAL(share), LK_TENSOR(target), LK_REAL(1 - smoothing)));
  }
  LK_TRY(lk_log_softmax(logits, -1, &terms));
  LK_TRY(LK_APPLY(mul, &terms, LK_TENSOR(terms), LK_TENSOR(smoothed)));
  if (weight) LK_TRY(LK_APPLY(mul, &terms, LK_TENSOR(terms), LK_TENSOR(weight)));
  LK_TRY(lk_sum(terms, &(lk_dims){1, {-1}}, false, &terms));
  LK_TRY(LK_APPLY(neg, &terms, LK_TENSOR(terms)));
  return reduce(terms, reduction, out);
}

static lk_status move_classes_last(lk_tensor *x, lk_tensor **out) {
  lk_dims order = {.count = lk_tensor_ndim(x)};
  if (order.count <= 2) return lk_tensor_share(x, out);
  for (int dim = 1; dim < order.count - 1; dim++) order.dim[dim] = dim + 1;
  order.dim[order.count - 1] = 1;
  return lk_permute(x, &order, out);
}

static lk_status cross_entropy(lk_tensor *logits, lk_tensor *target, lk_tensor *weight,
                               const cross_entropy_state *how, lk_tensor **out) {
  const lk_shape *shape = &logits->layout.shape, *given = &target->layout.shape;
  LK_REQUIRE(how->smoothing >= 0 && how->smoothing <= 1, "label_smoothing must be from 0 to 1, got %g",
             how->smoothing);
  LK_TRY(lk_tensor_check_floating(logits));
  LK_TRY(lk_tensor_check_same_device(logits, target));
  LK_REQUIRE(shape->ndim > 0, "the logits need a dimension of classes, got shape []");
  int class_dim = shape->ndim > 1;
  lk_shape labels = *shape;
  lk_shape_remove(&labels, class_dim);
  if (weight) {
    LK_TRY(lk_tensor_check_same_device(logits, weight));
    LK_REQUIRE(lk_tensor_ndim(weight) == 1 && weight->numel == shape->size[class_dim],
               "the weight has shape %s, but logits of shape %s have %lld classes",
               LK_SHAPE_TEXT(&weight->layout.shape), LK_SHAPE_TEXT(shape), (long long)shape->size[class_dim]);
    LK_REQUIRE(!lk_graph_needed(&weight, 1), "the class weights cannot require a gradient; detach them");
  }

  LK_AUTO lk_tensor *rows = NULL;
  LK_TRY(move_classes_last(logits, &rows));
  if (lk_dtype_is_floating(target->dtype) && lk_shape_equal(given, shape)) {
    LK_REQUIRE(how->ignore_index < 0, "ignore_index is %lld, but the target holds probabilities, not labels",
               (long long)how->ignore_index);
    LK_AUTO lk_tensor *probabilities = NULL;
    LK_TRY(move_classes_last(target, &probabilities));
    LK_TRY(lk_to(rows, how->dtype, rows->storage->device, &rows));
    return from_probabilities(rows, probabilities, weight, how->smoothing, how->reduction, out);
  }
  LK_REQUIRE(lk_shape_equal(given, &labels),
             "the target has shape %s, but logits of shape %s need labels of shape %s", LK_SHAPE_TEXT(given),
             LK_SHAPE_TEXT(shape), LK_SHAPE_TEXT(&labels));
  LK_REQUIRE(lk_dtype_category(target->dtype) == 1,
             "the target must hold integer labels such as int64, got %s", lk_dtype_name(target->dtype));
  return from_labels(rows, target, weight, how, out);
}

lk_status lk_cross_entropy(lk_tensor *logits, lk_tensor *target, lk_tensor *weight, int64_t ignore_index,
                           lk_loss_reduction reduction, lk_tensor **out) {
  return lk_smoothed_cross_entropy(logits, target, weight, ignore_index, 0, reduction, out);
}

lk_status lk_smoothed_cross_entropy(lk_tensor *logits, lk_tensor *target, lk_tensor *weight,
                                    int64_t ignore_index, double smoothing, lk_loss_reduction reduction,
                                    lk_tensor **out) {
  cross_entropy_state how = {ignore_index, smoothing, reduction, logits->dtype};
  return cross_entropy(logits, target, weight, &how, out);
}

static lk_status check_binary(const lk_tensor *input, const lk_tensor *target) {
  LK_TRY(lk_tensor_check_floating(input));
  LK_REQUIRE(lk_shape_equal(&input->layout.shape, &target->layout.shape),
             "the input has shape %s, so the target must too, but it has shape %s",
             LK_SHAPE_TEXT(&input->layout.shape), LK_SHAPE_TEXT(&target->layout.shape));
  return LK_OK;
}

static lk_status check_weight(const char *name, const lk_tensor *weight, const lk_tensor *input) {
  LK_REQUIRE(!weight || lk_shape_expands_to(&weight->layout.shape, &input->layout.shape),
             "%s has shape %s, which does not expand to the input's %s", name,
             LK_SHAPE_TEXT(&weight->layout.shape), LK_SHAPE_TEXT(&input->layout.shape));
  return LK_OK;
}

static lk_status check_probabilities(const char *name, lk_tensor *x, const char *advice) {
  double least = 0, greatest = 0;
  if (x->numel == 0) return LK_OK;
  LK_TRY(lk_read_extreme(LK_MINIMUM, x, &least));
  LK_TRY(lk_read_extreme(LK_MAXIMUM, x, &greatest));
  LK_REQUIRE(least >= 0 && greatest <= 1, "the %s must be between 0 and 1, got %g%s", name,
             least >= 0 ? greatest : least, advice);
  return LK_OK;
}

static lk_status weigh_and_reduce(lk_tensor *losses, lk_tensor *weight, lk_loss_reduction reduction,
                                  lk_tensor **out) {
  LK_AUTO lk_tensor *weighted = lk_tensor_retain(losses);
  LK_TRY(check_weight("weight", weight, losses));
  if (weight) LK_TRY(LK_APPLY(mul, &weighted, LK_TENSOR(losses), LK_TENSOR(weight)));
  return reduce(weighted, reduction, out);
}

lk_status lk_binary_cross_entropy(lk_tensor *input, lk_tensor *target, lk_tensor *weight,
                                  lk_loss_reduction reduction, lk_tensor **out) {
  LK_AUTO lk_tensor *losses = NULL;
  LK_TRY(check_binary(input, target));
  LK_TRY(check_probabilities("input", input, "; for logits, use binary_cross_entropy_with_logits"));
  LK_TRY(check_probabilities("target", target, ""));
  LK_TRY(LK_APPLY(probability_loss, &losses, LK_TENSOR(input), LK_TENSOR(target)));
  return weigh_and_reduce(losses, weight, reduction, out);
}

lk_status lk_binary_cross_entropy_with_logits(lk_tensor *input, lk_tensor *target, lk_tensor *weight,
                                              lk_tensor *positive_weight, lk_loss_reduction reduction,
                                              lk_tensor **out) {
  LK_AUTO lk_tensor *losses = NULL;
  LK_TRY(check_binary(input, target));
  LK_TRY(check_weight("pos_weight", positive_weight, input));
  LK_TRY(LK_APPLY(logit_loss, &losses, LK_TENSOR(input), LK_TENSOR(target),
                  positive_weight ? LK_TENSOR(positive_weight) : LK_INTEGER(1)));
  return weigh_and_reduce(losses, weight, reduction, out);
}

lk_status lk_mse_loss(lk_tensor *input, lk_tensor *target, lk_loss_reduction reduction, lk_tensor **out) {
  const lk_shape *a = &input->layout.shape, *b = &target->layout.shape;
  /* [n, 1] against [n] would broadcast to every pair, and train without complaint on the wrong loss. */
  LK_REQUIRE(lk_shape_expands_to(a, b) || lk_shape_expands_to(b, a),
             "the input has shape %s and the target has shape %s; one must expand to the other",
             LK_SHAPE_TEXT(a), LK_SHAPE_TEXT(b));
  LK_AUTO lk_tensor *errors = NULL;
  LK_TRY(LK_APPLY(squared_error, &errors, LK_TENSOR(input), LK_TENSOR(target)));
  return reduce(errors, reduction, out);
}

static lk_status parse_reduction(const char *name, lk_loss_reduction *out) {
  static const char *const names[] = {
      [LK_LOSS_MEAN] = "mean", [LK_LOSS_SUM] = "sum", [LK_LOSS_NONE] = "none"};
  for (int i = 0; i < LK_LENGTH(names); i++) {
    *out = (lk_loss_reduction)i;
    if (strcmp(name, names[i]) == 0) return LK_OK;
  }
  return LK_FAIL(LK_ERROR_ARGUMENT, "reduction must be \"mean\", \"sum\" or \"none\", got \"%s\"", name);
}

LK_FUNCTIONAL_OP(cross_entropy,
                 "tensor logits, tensor target, tensor? weight, *, integer ignore_index = -100, string "
                 "reduction = mean, number label_smoothing = 0 -> tensor",
                 "The cross-entropy of logits against labels that count from 0, or against probabilities.") {
  cross_entropy_state how = {.ignore_index = in[3].integer,
                             .smoothing = in[5].number,
                             .dtype = lk_autocast_widened(in[0].tensor->dtype)};
  LK_TRY(parse_reduction(in[4].string, &how.reduction));
  return cross_entropy(in[0].tensor, in[1].tensor, in[2].tensor, &how, &out->tensor);
}

LK_FUNCTIONAL_OP(mse_loss, "tensor input, tensor target, *, string reduction = mean -> tensor",
                 "The squared error.") {
  lk_loss_reduction reduction;
  LK_TRY(parse_reduction(in[2].string, &reduction));
  return lk_mse_loss(in[0].tensor, in[1].tensor, reduction, &out->tensor);
}

LK_FUNCTIONAL_OP(binary_cross_entropy,
                 "tensor input, tensor target, tensor? weight, *, string reduction = mean -> tensor",
                 "The cross-entropy of probabilities against targets from 0 to 1.") {
  lk_loss_reduction reduction;
  LK_TRY(parse_reduction(in[3].string, &reduction));
  return lk_binary_cross_entropy(in[0].tensor, in[1].tensor, in[2].tensor, reduction, &out->tensor);
}

LK_FUNCTIONAL_OP(
    binary_cross_entropy_with_logits,
    "tensor input, tensor target, tensor? weight, *, tensor? pos_weight, string reduction = mean "
    "-> tensor",
    "binary_cross_entropy of sigmoid(input), computed stably.") {
  lk_loss_reduction reduction;
  LK_TRY(parse_reduction(in[4].string, &reduction));
  return lk_binary_cross_entropy_with_logits(in[0].tensor, in[1].tensor, in[2].tensor, in[3].tensor,
                                             reduction, &out->tensor);
}
