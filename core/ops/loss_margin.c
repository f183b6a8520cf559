/* These losses ask that scores or distances lie apart by a margin. */
#include "ops/create.h"
#include "ops/distances.h"
#include "ops/index.h"
#include "ops/loss_composed.h"
#include "ops/reduce.h"
#include "ops/scan.h"
#include "ops/view.h"

static const lk_dims last_dim = {1, {-1}};

/* Replaces x with max(margin - x, 0). */
static lk_status shortfall(lk_tensor **x, double margin) {
  LK_TRY(LK_APPLY(sub, x, LK_REAL(margin), LK_TENSOR(*x)));
  return LK_UPDATE(clamp_min, *x, LK_INTEGER(0));
}

/* Adds `items` to `sum` where the target compares with `label` as the formula asks. */
static lk_status add_where(lk_formula comparison, lk_tensor *target, int label, lk_tensor *items,
                           lk_tensor **sum) {
  LK_AUTO lk_tensor *chosen = NULL;
  LK_TRY(lk_elementwise(comparison, (lk_operand[]){LK_TENSOR(target), LK_INTEGER(label)}, &chosen));
  LK_TRY(LK_APPLY(where, &chosen, LK_TENSOR(chosen), LK_TENSOR(items), LK_INTEGER(0)));
  return *sum ? LK_UPDATE(add, *sum, LK_TENSOR(chosen)) : lk_tensor_move(&chosen, sum);
}

LK_FUNCTIONAL_OP(margin_ranking_loss,
                 "tensor input1, tensor input2, tensor target, number margin = 0, *, string reduction = mean "
                 "-> tensor",
                 "max(margin - target (input1 - input2), 0), for a target of 1 or -1.") {
  int ndim = lk_tensor_ndim(in[0].tensor);
  LK_REQUIRE(lk_tensor_ndim(in[1].tensor) == ndim && lk_tensor_ndim(in[2].tensor) == ndim,
             "the inputs and the target must have equally many dimensions, got shapes %s, %s and %s",
             LK_SHAPE_TEXT(&in[0].tensor->layout.shape), LK_SHAPE_TEXT(&in[1].tensor->layout.shape),
             LK_SHAPE_TEXT(&in[2].tensor->layout.shape));
  LK_AUTO lk_tensor *y = NULL;
  LK_TRY(lk_to_wide(in[0].tensor, &y));
  LK_TRY(LK_UPDATE(sub, y, in[1].operand));
  LK_TRY(LK_UPDATE(mul, y, in[2].operand));
  LK_TRY(shortfall(&y, in[3].number));
  return lk_loss_finish(y, in[4].string, in, 3, out);
}

LK_FUNCTIONAL_OP(hinge_embedding_loss,
                 "tensor input, tensor target, number margin = 1, *, string reduction = mean -> tensor",
                 "The input where the target is 1, and max(margin - input, 0) where it is -1.") {
  LK_AUTO lk_tensor *x = NULL;
  LK_AUTO lk_tensor *y = NULL;
  LK_AUTO lk_tensor *labels = NULL;
  LK_TRY(lk_loss_check_pair("the target", in[0].tensor, in[1].tensor));
  LK_TRY(lk_to_wide(in[0].tensor, &x));
  LK_TRY(lk_to_wide(in[1].tensor, &labels));
  LK_TRY(add_where(lk_formula_ne, labels, -1, x, &y));
  LK_TRY(shortfall(&x, in[2].number));
  LK_TRY(add_where(lk_formula_ne, labels, 1, x, &y));
  return lk_loss_finish(y, in[3].string, in, 1, out);
}

static lk_status dot(lk_tensor *a, lk_tensor *b, double addend, lk_tensor **out) {
  LK_AUTO lk_tensor *y = NULL;
  LK_TRY(lk_to_wide(a, &y));
  LK_TRY(LK_UPDATE(mul, y, LK_TENSOR(b)));
  LK_TRY(lk_sum(y, &last_dim, false, &y));
  return LK_APPLY(add, out, LK_TENSOR(y), LK_REAL(addend));
}

LK_FUNCTIONAL_OP(
    cosine_embedding_loss,
    "tensor input1, tensor input2, tensor target, number margin = 0, *, string reduction = mean "
    "-> tensor",
    "1 - the cosine of two rows where the target is 1, and max(cosine - margin, 0) where it is -1.") {
  lk_tensor *a = in[0].tensor, *b = in[1].tensor;
  int ndim = lk_tensor_ndim(in[2].tensor) + 1;
  LK_REQUIRE(
      ndim <= 2 && lk_tensor_ndim(a) == ndim && lk_tensor_ndim(b) == ndim,
      "expected inputs of shape [batch, features] and a target of shape [batch], or both with no batch, "
      "got %s, %s and %s",
      LK_SHAPE_TEXT(&a->layout.shape), LK_SHAPE_TEXT(&b->layout.shape),
      LK_SHAPE_TEXT(&in[2].tensor->layout.shape));
  const double eps = 1e-12;
  LK_AUTO lk_tensor *cosine = NULL;
  LK_AUTO lk_tensor *lengths = NULL;
  LK_AUTO lk_tensor *items = NULL;
  LK_AUTO lk_tensor *labels = NULL;
  LK_AUTO lk_tensor *y = NULL;
  LK_TRY(dot(a, a, eps, &lengths));
  LK_TRY(dot(b, b, eps, &items));
  LK_TRY(LK_UPDATE(mul, lengths, LK_TENSOR(items)));
  LK_TRY(LK_UPDATE(sqrt, lengths));
  LK_TRY(dot(a, b, 0, &cosine));
  LK_TRY(LK_UPDATE(div, cosine, LK_TENSOR(lengths)));
  LK_TRY(lk_to_wide(in[2].tensor, &labels));
  LK_TRY(LK_APPLY(sub, &items, LK_INTEGER(1), LK_TENSOR(cosine)));
  LK_TRY(add_where(lk_formula_eq, labels, 1, items, &y));
  LK_TRY(shortfall(&items, 1 - in[3].number));
  LK_TRY(add_where(lk_formula_eq, labels, -1, items, &y));
  return lk_loss_finish(y, in[4].string, in, 2, out);
}

LK_FUNCTIONAL_OP(
    triplet_margin_loss,
    "tensor anchor, tensor positive, tensor negative, number margin = 1, number p = 2, "
    "number eps = 1e-6, bool swap = false, *, string reduction = mean -> tensor",
    "How far the negative falls short of lying margin further from the anchor than the positive.") {
  lk_tensor *anchor = in[0].tensor, *positive = in[1].tensor, *negative = in[2].tensor;
  double p = in[4].number, eps = in[5].number;
  LK_REQUIRE(in[3].number > 0, "margin must be above 0, got %g", in[3].number);
  LK_REQUIRE(lk_tensor_ndim(positive) == lk_tensor_ndim(anchor) &&
                 lk_tensor_ndim(negative) == lk_tensor_ndim(anchor),
             "the three tensors must have equally many dimensions, got shapes %s, %s and %s",
             LK_SHAPE_TEXT(&anchor->layout.shape), LK_SHAPE_TEXT(&positive->layout.shape),
             LK_SHAPE_TEXT(&negative->layout.shape));
  LK_AUTO lk_tensor *y = NULL;
  LK_AUTO lk_tensor *other = NULL;
  LK_TRY(lk_pairwise_distance(anchor, negative, p, eps, false, &y));
  if (in[6].flag) {
    LK_TRY(lk_pairwise_distance(positive, negative, p, eps, false, &other));
    LK_TRY(LK_UPDATE(minimum, y, LK_TENSOR(other)));
  }
  LK_TRY(lk_pairwise_distance(anchor, positive, p, eps, false, &other));
  LK_TRY(LK_UPDATE(sub, y, LK_TENSOR(other)));
  LK_TRY(shortfall(&y, in[3].number));
  return lk_loss_finish(y, in[7].string, in, 3, out);
}

LK_FUNCTIONAL_OP(soft_margin_loss, "tensor input, tensor target, *, string reduction = mean -> tensor",
                 "log(1 + exp(-target input)), for a target of 1 or -1.") {
  LK_AUTO lk_tensor *y = NULL;
  LK_TRY(lk_loss_check_pair("the target", in[0].tensor, in[1].tensor));
  LK_TRY(lk_to_wide(in[0].tensor, &y));
  LK_TRY(LK_UPDATE(mul, y, in[1].operand));
  LK_TRY(LK_UPDATE(log_sigmoid, y));
  LK_TRY(LK_UPDATE(neg, y));
  return lk_loss_finish(y, in[2].string, in, 1, out);
}

/* Replaces the classes' items with their mean for each row. It is a sum and a division, so that the only mean
 * in the loss is the one over the rows. */
static lk_status average_classes(lk_tensor **items) {
  int64_t classes = lk_tensor_ndim(*items) > 0 ? lk_tensor_size(*items, lk_tensor_ndim(*items) - 1) : 1;
  LK_TRY(lk_sum(*items, &last_dim, false, items));
  return LK_UPDATE(div, *items, LK_INTEGER(classes));
}

LK_FUNCTIONAL_OP(multilabel_soft_margin_loss,
                 "tensor input, tensor target, tensor? weight, *, string reduction = mean -> tensor",
                 "For each row, the mean over the classes of binary_cross_entropy_with_logits.") {
  LK_AUTO lk_tensor *y = NULL;
  LK_TRY(lk_loss_check_pair("the target", in[0].tensor, in[1].tensor));
  LK_TRY(lk_to_wide(in[0].tensor, &y));
  LK_TRY(LK_UPDATE(logit_loss, y, in[1].operand, LK_INTEGER(1)));
  if (in[2].given) {
    LK_TRY(lk_loss_check_pair("weight", in[0].tensor, in[2].tensor));
    LK_TRY(LK_UPDATE(mul, y, in[2].operand));
  }
  LK_TRY(average_classes(&y));
  return lk_loss_finish(y, in[3].string, in, 2, out);
}

/* Gives the scores as a wide matrix, with a row for each item. */
static lk_status read_scores(lk_tensor *input, const lk_tensor *labels, lk_tensor **out) {
  const lk_shape *shape = &input->layout.shape;
  LK_TRY(lk_tensor_check_floating(input));
  LK_REQUIRE(lk_dtype_category(labels->dtype) == 1, "the target must hold integer labels, got %s",
             lk_dtype_name(labels->dtype));
  int64_t classes = shape->ndim > 0 ? shape->size[shape->ndim - 1] : 1;
  LK_REQUIRE(shape->ndim <= 2 && classes > 0,
             "expected an input of shape [batch, classes] or [classes], got %s", LK_SHAPE_TEXT(shape));
  LK_TRY(lk_to_wide(input, out));
  return lk_reshape(*out, &(lk_shape){2, {input->numel / classes, classes}}, out);
}

LK_FUNCTIONAL_OP(
    multi_margin_loss,
    "tensor input, tensor target, integer p = 1, number margin = 1, tensor? weight, *, "
    "string reduction = mean -> tensor",
    "For each row, how far the label's score falls short of beating each other by margin, to the "
    "power p, over the number of classes.") {
  lk_tensor *target = in[1].tensor;
  LK_REQUIRE(in[2].integer == 1 || in[2].integer == 2, "p must be 1 or 2, got %lld",
             (long long)in[2].integer);
  LK_AUTO lk_tensor *y = NULL;
  LK_AUTO lk_tensor *labels = NULL;
  LK_AUTO lk_tensor *chosen = NULL;
  LK_TRY(read_scores(in[0].tensor, target, &y));
  int64_t rows = lk_tensor_size(y, 0), classes = lk_tensor_size(y, 1);
  LK_REQUIRE(lk_tensor_ndim(target) <= 1 && target->numel == rows,
             "an input of shape %s needs a target of shape [%lld], got %s",
             LK_SHAPE_TEXT(&in[0].tensor->layout.shape), (long long)rows,
             LK_SHAPE_TEXT(&target->layout.shape));
  LK_TRY(lk_reshape(target, &(lk_shape){2, {rows, 1}}, &labels));
  LK_TRY(lk_gather(y, 1, labels, &chosen));
  LK_TRY(LK_UPDATE(sub, y, LK_TENSOR(chosen)));
  LK_TRY(LK_UPDATE(add, y, LK_REAL(in[3].number)));
  LK_TRY(LK_UPDATE(relu, y));
  if (in[2].integer == 2) LK_TRY(LK_UPDATE(square, y));
  LK_TRY(lk_scatter(y, 1, labels, LK_INTEGER(0), &y));
  LK_TRY(average_classes(&y));
  if (in[4].given) {
    LK_REQUIRE(lk_tensor_ndim(in[4].tensor) <= 1 && in[4].tensor->numel == classes,
               "weight has shape %s, but there are %lld classes", LK_SHAPE_TEXT(&in[4].tensor->layout.shape),
               (long long)classes);
    LK_TRY(lk_flatten(in[4].tensor, 0, -1, &chosen));
    LK_TRY(lk_index_select(chosen, 0, target, &chosen));
    LK_TRY(LK_UPDATE(mul, y, LK_TENSOR(chosen)));
  }
  LK_TRY(lk_reshape(y, &target->layout.shape, &y));
  return lk_loss_finish(y, in[5].string, in, 1, out);
}

/* A row's labels end at its first negative one. This replaces the rest with 0, and marks those that count. */
static lk_status cut_labels(lk_tensor **labels, lk_tensor **counts) {
  LK_TRY(LK_APPLY(lt, counts, LK_TENSOR(*labels), LK_INTEGER(0)));
  LK_TRY(lk_to_dtype(*counts, LK_INT64, counts));
  LK_TRY(lk_cumsum(*counts, 1, counts));
  LK_TRY(LK_UPDATE(eq, *counts, LK_INTEGER(0)));
  return LK_APPLY(where, labels, LK_TENSOR(*counts), LK_TENSOR(*labels), LK_INTEGER(0));
}

/* Gives a mask of shape [rows, labels, classes], of each label that counts with each class that is no label.
 */
static lk_status find_rivals(lk_tensor *labels, lk_tensor *counts, lk_tensor **out) {
  LK_AUTO lk_tensor *ones = NULL;
  LK_AUTO lk_tensor *others = NULL;
  LK_TRY(lk_to_dtype(counts, LK_INT64, &ones));
  LK_TRY(lk_full(&labels->layout.shape, lk_scalar_integer(0), LK_INT64, labels->storage->device, &others));
  LK_TRY(lk_scatter_add(others, 1, labels, LK_TENSOR(ones), &others));
  LK_TRY(LK_UPDATE(eq, others, LK_INTEGER(0)));
  LK_TRY(lk_unsqueeze(others, 1, &others));
  LK_TRY(lk_unsqueeze(counts, 2, out));
  return LK_UPDATE(logical_and, *out, LK_TENSOR(others));
}

LK_FUNCTIONAL_OP(
    multilabel_margin_loss, "tensor input, tensor target, *, string reduction = mean -> tensor",
    "multi_margin_loss for several labels a row, which end at the first -1. Its memory grows with "
    "the square of the classes.") {
  const lk_shape *shape = &in[0].tensor->layout.shape;
  LK_REQUIRE(lk_shape_equal(shape, &in[1].tensor->layout.shape),
             "the input has shape %s, so the target must too, but it has shape %s", LK_SHAPE_TEXT(shape),
             LK_SHAPE_TEXT(&in[1].tensor->layout.shape));
  LK_AUTO lk_tensor *y = NULL;
  LK_AUTO lk_tensor *labels = NULL;
  LK_AUTO lk_tensor *mask = NULL;
  LK_AUTO lk_tensor *chosen = NULL;
  LK_TRY(read_scores(in[0].tensor, in[1].tensor, &y));
  LK_TRY(lk_reshape(in[1].tensor, &y->layout.shape, &labels));
  LK_TRY(cut_labels(&labels, &mask));
  LK_TRY(lk_gather(y, 1, labels, &chosen));
  LK_TRY(find_rivals(labels, mask, &labels));
  LK_TRY(lk_unsqueeze(chosen, 2, &chosen));
  LK_TRY(lk_unsqueeze(y, 1, &y));
  LK_TRY(LK_UPDATE(sub, y, LK_TENSOR(chosen)));
  LK_TRY(LK_UPDATE(add, y, LK_INTEGER(1)));
  LK_TRY(LK_UPDATE(relu, y));
  LK_TRY(LK_APPLY(where, &y, LK_TENSOR(labels), LK_TENSOR(y), LK_INTEGER(0)));
  LK_TRY(lk_sum(y, &(lk_dims){1, {1}}, false, &y));
  LK_TRY(average_classes(&y));
  if (shape->ndim < 2) LK_TRY(lk_squeeze(y, NULL, &y));
  return lk_loss_finish(y, in[2].string, in, 1, out);
}
