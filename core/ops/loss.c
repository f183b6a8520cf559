/* These are the losses over classes. */
#include "ops/loss.h"

#include "autograd/tally.h"
#include "kernels/loss.h"
#include "ops/autocast.h"
#include "ops/copy.h"
#include "ops/differentiable.h"
#include "ops/index.h"
#include "ops/loss_reduction.h"
#include "ops/reduce.h"
#include "ops/slice.h"
#include "ops/softmax.h"
#include "ops/view.h"
#include "tensor/copy.h"

static lk_kernel forward_kernel = {.name = "cross_entropy"},
                 backward_kernel = {.name = "cross_entropy_backward"};

/* Both kernels read these tensors. */
enum { LOGITS, TARGET, WEIGHT, NORMS, DIVISOR, OPERAND_COUNT };

typedef struct cross_entropy_state {
  int64_t ignore_index;
  double smoothing;
  lk_loss_reduction reduction;
  lk_dtype dtype; /* of the result: the logits', or that widened */
  lk_tally tally;
} cross_entropy_state;

static lk_cross_entropy_arguments describe(lk_tensor *const *operands, const cross_entropy_state *state) {
  const lk_tensor *logits = operands[LOGITS];
  return (lk_cross_entropy_arguments){.rows = operands[TARGET]->numel,
                                      .classes = lk_tensor_size(logits, lk_tensor_ndim(logits) - 1),
                                      .ignore_index = state->ignore_index,
                                      .logits = lk_tensor_data(logits),
                                      .target = lk_tensor_data(operands[TARGET]),
                                      .weight = operands[WEIGHT] ? lk_tensor_data(operands[WEIGHT]) : NULL,
                                      .smoothing = state->smoothing,
                                      .averages = state->reduction == LK_LOSS_MEAN,
                                      .norms = lk_tensor_data(operands[NORMS]),
                                      .divisor = lk_tensor_data(operands[DIVISOR])};
}

static lk_status cross_entropy_backward(lk_node *node, lk_tensor *const *grad, lk_tensor **into) {
  const cross_entropy_state *state = node->state;
  const lk_tensor *logits = node->saved[LOGITS];
  LK_AUTO lk_tensor *dense = NULL;
  LK_TRY(lk_tensor_dense(grad[0], lk_dtype_widened(logits->dtype), &dense));
  LK_TRY(lk_tensor_new_like(logits, &into[0]));
  lk_cross_entropy_arguments arguments = describe(node->saved, state);
  if (lk_node_divisor(node)) arguments.divisor = lk_tensor_data(lk_node_divisor(node));
  arguments.grad = lk_tensor_data(dense);
  arguments.grad_stride = state->reduction == LK_LOSS_NONE;
  arguments.grad_logits = lk_tensor_data(into[0]);
  return lk_kernel_run(&backward_kernel, logits->storage->device, logits->dtype, &arguments);
}

static lk_status cross_entropy_differentiable(lk_node *node, lk_tensor *const *grad, lk_tensor **into) {
  const cross_entropy_state *state = node->state;
  LK_AUTO lk_tensor *logits = NULL;
  LK_TRY(lk_node_input(node, 0, node->saved[LOGITS], &logits));
  lk_cross_entropy_call call = {
      logits,          node->saved[TARGET], node->saved[WEIGHT], node->saved[DIVISOR], state->ignore_index,
      state->smoothing};
  return lk_cross_entropy_gradient(&call, grad[0], &into[0]);
}

/* The classes are the last dimension here. */
static lk_status from_labels(lk_tensor *logits, lk_tensor *target, lk_tensor *weight,
                             const cross_entropy_state *state, lk_tensor **out) {
  static const lk_node_type type = {"cross_entropy", sizeof *state, .backward = cross_entropy_backward,
                                    .differentiable_backward = cross_entropy_differentiable};
  lk_device *device = logits->storage->device;
  lk_dtype dtype = lk_kernel_dtype(&forward_kernel, device, logits->dtype), wide = lk_dtype_widened(dtype);
  LK_AUTO_LIST lk_tensor_list operands = {0};
  LK_AUTO lk_tensor *losses = NULL;
  LK_AUTO lk_tensor *total = NULL;
  LK_TRY(lk_tensor_list_new(OPERAND_COUNT, &operands));
  LK_TRY(lk_tensor_dense(logits, dtype, &operands.items[LOGITS]));
  LK_TRY(lk_tensor_dense(target, LK_INT64, &operands.items[TARGET]));
  if (weight) LK_TRY(lk_tensor_dense(weight, wide, &operands.items[WEIGHT]));
  LK_TRY(lk_tensor_new(&(lk_shape){1, {LK_ROW_NORMS * target->numel}}, wide, device, &operands.items[NORMS]));
  LK_TRY(lk_tensor_new(&(lk_shape){0}, wide, device, &operands.items[DIVISOR]));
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
  if (!node) return lk_tensor_move(result, out);
  cross_entropy_state *kept = node->state;
  *kept = *state;
  if (state->reduction == LK_LOSS_MEAN)
    lk_node_set_tally(node, &kept->tally, LK_TALLY_MEAN, 0, operands.items[DIVISOR]);
  if (state->reduction == LK_LOSS_SUM)
    lk_node_set_tally(node, &kept->tally, LK_TALLY_SUM, (double)target->numel, NULL);
  for (int i = 0; i < OPERAND_COUNT; i++) LK_TRY(lk_node_save(node, i, operands.items[i]));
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
  return lk_loss_reduce(terms, reduction, out);
}

static lk_status move_classes_last(lk_tensor *x, lk_tensor **out) {
  lk_dims order = {.count = lk_tensor_ndim(x)};
  if (order.count <= 2) return lk_tensor_share(x, out);
  for (int dim = 1; dim < order.count - 1; dim++) order.dim[dim] = dim + 1;
  order.dim[order.count - 1] = 1;
  return lk_permute(x, &order, out);
}

static lk_status check_classes(const lk_tensor *logits, const lk_tensor *target, lk_tensor *weight) {
  const lk_shape *shape = &logits->layout.shape;
  LK_TRY(lk_tensor_check_floating(logits));
  LK_TRY(lk_tensor_check_same_device(logits, target));
  LK_REQUIRE(shape->ndim > 0, "the logits need a dimension of classes, got shape []");
  int class_dim = shape->ndim > 1;
  if (weight) {
    LK_TRY(lk_tensor_check_same_device(logits, weight));
    LK_REQUIRE(lk_tensor_ndim(weight) == 1 && weight->numel == shape->size[class_dim],
               "the weight has shape %s, but logits of shape %s have %lld classes",
               LK_SHAPE_TEXT(&weight->layout.shape), LK_SHAPE_TEXT(shape), (long long)shape->size[class_dim]);
    LK_REQUIRE(!lk_graph_needed(&weight, 1), "the class weights cannot require a gradient; detach them");
  }
  return LK_OK;
}

static lk_status check_labels(const lk_tensor *logits, const lk_tensor *target) {
  const lk_shape *shape = &logits->layout.shape, *given = &target->layout.shape;
  lk_shape labels = *shape;
  lk_shape_remove(&labels, shape->ndim > 1);
  LK_REQUIRE(lk_shape_equal(given, &labels),
             "the target has shape %s, but logits of shape %s need labels of shape %s", LK_SHAPE_TEXT(given),
             LK_SHAPE_TEXT(shape), LK_SHAPE_TEXT(&labels));
  LK_REQUIRE(lk_dtype_category(target->dtype) == 1,
             "the target must hold integer labels such as int64, got %s", lk_dtype_name(target->dtype));
  return LK_OK;
}

static lk_status cross_entropy(lk_tensor *logits, lk_tensor *target, lk_tensor *weight,
                               const cross_entropy_state *how, lk_tensor **out) {
  LK_REQUIRE(how->smoothing >= 0 && how->smoothing <= 1, "label_smoothing must be from 0 to 1, got %g",
             how->smoothing);
  LK_TRY(check_classes(logits, target, weight));

  LK_AUTO lk_tensor *rows = NULL;
  LK_TRY(move_classes_last(logits, &rows));
  if (lk_dtype_is_floating(target->dtype) && lk_shape_equal(&target->layout.shape, &logits->layout.shape)) {
    LK_REQUIRE(how->ignore_index < 0, "ignore_index is %lld, but the target holds probabilities, not labels",
               (long long)how->ignore_index);
    LK_AUTO lk_tensor *probabilities = NULL;
    LK_TRY(move_classes_last(target, &probabilities));
    LK_TRY(lk_to(rows, how->dtype, rows->storage->device, &rows));
    return from_probabilities(rows, probabilities, weight, how->smoothing, how->reduction, out);
  }
  LK_TRY(check_labels(logits, target));
  return from_labels(rows, target, weight, how, out);
}

lk_status lk_cross_entropy(lk_tensor *logits, lk_tensor *target, lk_tensor *weight, int64_t ignore_index,
                           lk_loss_reduction reduction, lk_tensor **out) {
  return lk_smoothed_cross_entropy(logits, target, weight, ignore_index, 0, reduction, out);
}

lk_status lk_smoothed_cross_entropy(lk_tensor *logits, lk_tensor *target, lk_tensor *weight,
                                    int64_t ignore_index, double smoothing, lk_loss_reduction reduction,
                                    lk_tensor **out) {
  cross_entropy_state how = {ignore_index, smoothing, reduction, .dtype = logits->dtype};
  return cross_entropy(logits, target, weight, &how, out);
}

/* Gives each row's entry at its label. */
static lk_status pick(lk_tensor *input, lk_tensor *labels, lk_tensor **out) {
  LK_AUTO lk_tensor *rows = NULL;
  LK_TRY(move_classes_last(input, &rows));
  LK_TRY(lk_unsqueeze(labels, -1, out));
  LK_TRY(lk_gather(rows, -1, *out, out));
  return lk_select(*out, -1, 0, out);
}

static lk_status weighted_mean_backward(lk_node *node, lk_tensor *const *grad, lk_tensor **into) {
  lk_tensor *divisor = lk_node_divisor(node) ? lk_node_divisor(node) : node->saved[0];
  return LK_APPLY(div, &into[0], LK_TENSOR(grad[0]), LK_TENSOR(divisor));
}

lk_status lk_weighted_mean(const char *name, lk_tensor *sum, lk_tensor *total_weight, lk_tensor **out) {
  static const lk_node_type type = {"mean", sizeof(lk_tally), .backward = weighted_mean_backward,
                                    .differentiable_backward = weighted_mean_backward};
  LK_AUTO lk_tensor *mean = NULL;
  lk_node *node = NULL;
  {
    LK_NO_GRAD();
    LK_TRY(LK_APPLY(div, &mean, LK_TENSOR(sum), LK_TENSOR(total_weight)));
  }
  LK_TRY(lk_node_record(&type, &sum, 1, mean, &node));
  if (node) node->name = name;
  if (node) lk_node_set_tally(node, node->state, LK_TALLY_MEAN, 0, total_weight);
  if (node) LK_TRY(lk_node_save(node, 0, total_weight));
  return lk_tensor_move(&mean, out);
}

lk_status lk_nll_loss(lk_tensor *input, lk_tensor *target, lk_tensor *weight, int64_t ignore_index,
                      lk_loss_reduction reduction, lk_tensor **out) {
  LK_TRY(check_classes(input, target, weight));
  LK_TRY(check_labels(input, target));
  lk_device *device = input->storage->device;
  LK_AUTO lk_tensor *counted = NULL;
  LK_AUTO lk_tensor *labels = NULL;
  LK_AUTO lk_tensor *losses = NULL;
  LK_AUTO lk_tensor *weights = NULL;
  LK_TRY(LK_APPLY(ne, &counted, LK_TENSOR(target), LK_INTEGER(ignore_index)));
  LK_TRY(LK_APPLY(where, &labels, LK_TENSOR(counted), LK_TENSOR(target), LK_INTEGER(0)));
  LK_TRY(pick(input, labels, &losses));
  LK_TRY(LK_APPLY(neg, &losses, LK_TENSOR(losses)));
  LK_TRY(LK_APPLY(where, &losses, LK_TENSOR(counted), LK_TENSOR(losses), LK_INTEGER(0)));
  if (weight) LK_TRY(lk_index(weight, 0, labels, &weights));
  LK_TRY(LK_APPLY(where, &weights, LK_TENSOR(counted), weight ? LK_TENSOR(weights) : LK_INTEGER(1),
                  LK_INTEGER(0)));
  LK_TRY(lk_to(weights, lk_dtype_widened(input->dtype), device, &weights));
  LK_TRY(LK_APPLY(mul, &losses, LK_TENSOR(losses), LK_TENSOR(weights)));
  if (reduction != LK_LOSS_NONE) LK_TRY(lk_sum(losses, NULL, false, &losses));
  if (reduction == LK_LOSS_MEAN) {
    LK_TRY(lk_sum(weights, NULL, false, &weights));
    LK_TRY(lk_weighted_mean("nll_loss", losses, weights, &losses));
  }
  return lk_to(losses, input->dtype, device, out);
}

lk_status lk_one_hot(lk_tensor *labels, int64_t classes, lk_tensor **out) {
  LK_REQUIRE(lk_dtype_category(labels->dtype) == 1, "expected integer labels such as int64, got %s",
             lk_dtype_name(labels->dtype));
  if (classes == -1) {
    double greatest = 0;
    LK_REQUIRE(labels->numel > 0, "there are no labels to count the classes from; give num_classes");
    LK_TRY(lk_read_extreme(LK_MAXIMUM, labels, &greatest));
    classes = (int64_t)LK_MIN(LK_MAX(greatest, 0), 0x1p62) + 1;
  }
  LK_REQUIRE(classes > 0, "num_classes must be positive, or -1, got %lld", (long long)classes);
  lk_shape shape = labels->layout.shape;
  LK_AUTO lk_tensor *zeros = NULL;
  LK_AUTO lk_tensor *places = NULL;
  LK_TRY(lk_shape_insert(&shape, shape.ndim, classes));
  LK_TRY(lk_tensor_zeros(&shape, LK_INT64, labels->storage->device, &zeros));
  LK_TRY(lk_unsqueeze(labels, -1, &places));
  return lk_scatter(zeros, -1, places, LK_INTEGER(1), out);
}

LK_FUNCTIONAL_OP(cross_entropy,
                 "tensor logits, tensor target, tensor? weight, *, integer ignore_index = -100, string "
                 "reduction = mean, number label_smoothing = 0 -> tensor",
                 "The cross-entropy of logits against labels that count from 0, or against probabilities.") {
  cross_entropy_state how = {.ignore_index = in[3].integer,
                             .smoothing = in[5].number,
                             .dtype = lk_autocast_widened(in[0].tensor->dtype)};
  LK_TRY(lk_loss_reduction_parse(in[4].string, &how.reduction));
  return cross_entropy(in[0].tensor, in[1].tensor, in[2].tensor, &how, &out->tensor);
}

LK_FUNCTIONAL_OP(nll_loss,
                 "tensor input, tensor target, tensor? weight, *, integer ignore_index = -100, string "
                 "reduction = mean -> tensor",
                 "Minus the log-probability that input gives each label, which counts from 0.") {
  lk_loss_reduction reduction;
  LK_TRY(lk_loss_reduction_parse(in[4].string, &reduction));
  return lk_nll_loss(in[0].tensor, in[1].tensor, in[2].tensor, in[3].integer, reduction, &out->tensor);
}

LK_FUNCTIONAL_OP(one_hot, "tensor labels, integer num_classes = -1 -> tensor",
                 "An int64 row for each label, with a 1 at its place from 0. -1 counts the classes from the "
                 "greatest label.") {
  return lk_one_hot(in[0].tensor, in[1].integer, &out->tensor);
}
