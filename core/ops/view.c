#include "ops/view.h"

#include "autograd/graph.h"
#include "ops/copy.h"
#include "tensor/copy.h"

#include <string.h>

/* `state` is copied into the node's state. */
static lk_status make_view(const lk_node_type *type, const void *state, lk_tensor *x, const lk_layout *layout,
                           lk_tensor **out) {
  LK_AUTO lk_tensor *view = NULL;
  lk_node *node = NULL;
  LK_TRY(lk_tensor_alias(x, *layout, &view));
  LK_TRY(lk_node_record_view(type, x, view, &node));
  if (node && state) memcpy(node->state, state, type->state_bytes);
  return lk_tensor_move(&view, out);
}

static lk_status reshape_backward(lk_node *node, lk_tensor *const *grad, lk_tensor **into) {
  return lk_tensor_reshaped(grad[0], node->state, &into[0]);
}

static lk_status reshape_differentiable(lk_node *node, lk_tensor *const *grad, lk_tensor **into) {
  return lk_reshape(grad[0], node->state, &into[0]);
}

static lk_status infer_shape(const lk_tensor *x, const lk_shape *given, lk_shape *out) {
  *out = *given;
  int inferred = -1;
  for (int dim = 0; dim < out->ndim; dim++) {
    LK_REQUIRE(out->size[dim] >= -1, "shape %s has a negative size", LK_SHAPE_TEXT(given));
    if (out->size[dim] != -1) continue;
    LK_REQUIRE(inferred < 0, "only one size of shape %s can be -1", LK_SHAPE_TEXT(given));
    inferred = dim;
    out->size[dim] = 1;
  }
  int64_t known = 0;
  LK_TRY(lk_shape_count(out, &known));
  LK_REQUIRE(inferred < 0 ? known == x->numel : known > 0 && x->numel % known == 0,
             "shape %s does not fit the %lld elements of shape %s", LK_SHAPE_TEXT(given), (long long)x->numel,
             LK_SHAPE_TEXT(&x->layout.shape));
  if (inferred >= 0) out->size[inferred] = x->numel / known;
  return LK_OK;
}

static lk_status reshape(lk_tensor *x, const lk_shape *given, bool may_copy, lk_tensor **out) {
  static const lk_node_type type = {"reshape", sizeof(lk_shape), .backward = reshape_backward,
                                    .differentiable_backward = reshape_differentiable, .is_linear = true};
  lk_shape shape;
  lk_layout layout;
  LK_TRY(infer_shape(x, given, &shape));
  if (lk_layout_reshape(&x->layout, &shape, &layout))
    return make_view(&type, &x->layout.shape, x, &layout, out);
  LK_REQUIRE(may_copy, "the strides of this %s tensor cannot express shape %s; use reshape, which copies",
             LK_SHAPE_TEXT(&x->layout.shape), LK_SHAPE_TEXT(&shape));
  LK_AUTO lk_tensor *dense = NULL;
  LK_TRY(lk_clone(x, &dense));
  layout = lk_layout_contiguous(&shape);
  return make_view(&type, &x->layout.shape, dense, &layout, out);
}

lk_status lk_reshape(lk_tensor *x, const lk_shape *shape, lk_tensor **out) {
  return reshape(x, shape, true, out);
}

lk_status lk_flatten(lk_tensor *x, int64_t first, int64_t last, lk_tensor **out) {
  lk_shape shape = x->layout.shape;
  int from = 0, to = 0;
  LK_TRY(lk_shape_dim(&shape, first, &from));
  LK_TRY(lk_shape_dim(&shape, last, &to));
  LK_REQUIRE(from <= to, "dimension %d comes after dimension %d", from + 1, to + 1);
  if (shape.ndim == 0) shape = (lk_shape){1, {1}};
  shape.size[from] = lk_shape_product(&shape, from, to + 1);
  while (to-- > from) lk_shape_remove(&shape, from + 1);
  return lk_reshape(x, &shape, out);
}

lk_status lk_unsqueeze(lk_tensor *x, int64_t dim, lk_tensor **out) {
  lk_shape shape = x->layout.shape;
  LK_REQUIRE(dim >= -shape.ndim - 1 && dim <= shape.ndim, "a new dimension %lld is out of range for shape %s",
             lk_ordinal(dim), LK_SHAPE_TEXT(&shape));
  LK_TRY(lk_shape_insert(&shape, (int)(dim < 0 ? dim + shape.ndim + 1 : dim), 1));
  return lk_reshape(x, &shape, out);
}

lk_status lk_squeeze(lk_tensor *x, const lk_dims *dims, lk_tensor **out) {
  lk_shape shape = x->layout.shape;
  unsigned chosen = 0;
  LK_TRY(lk_dims_resolve(dims, &shape, &chosen));
  for (int dim = shape.ndim - 1; dim >= 0; dim--) {
    if (chosen >> dim & 1U && shape.size[dim] == 1) lk_shape_remove(&shape, dim);
  }
  return lk_reshape(x, &shape, out);
}

static lk_status permute_backward(lk_node *node, lk_tensor *const *grad, lk_tensor **into) {
  return lk_tensor_alias(grad[0], lk_layout_permute(&grad[0]->layout, node->state), &into[0]);
}

static lk_status permute_differentiable(lk_node *node, lk_tensor *const *grad, lk_tensor **into) {
  lk_dims order = {.count = lk_tensor_ndim(grad[0])};
  for (int dim = 0; dim < order.count; dim++) order.dim[dim] = ((const int *)node->state)[dim];
  return lk_permute(grad[0], &order, &into[0]);
}

lk_status lk_permute(lk_tensor *x, const lk_dims *order, lk_tensor **out) {
  static const lk_node_type type = {"permute", sizeof(int[LK_MAX_DIMS]), .backward = permute_backward,
                                    .differentiable_backward = permute_differentiable, .is_linear = true};
  const lk_shape *shape = &x->layout.shape;
  LK_REQUIRE(order->count == shape->ndim, "shape %s needs an order of %d dimensions, got %d",
             LK_SHAPE_TEXT(shape), shape->ndim, order->count);
  unsigned distinct = 0;
  LK_TRY(lk_dims_resolve(order, shape, &distinct));
  int forward[LK_MAX_DIMS] = {0}, inverse[LK_MAX_DIMS] = {0};
  for (int dim = 0; dim < shape->ndim; dim++) {
    LK_TRY(lk_shape_dim(shape, order->dim[dim], &forward[dim]));
    inverse[forward[dim]] = dim;
  }
  lk_layout layout = lk_layout_permute(&x->layout, forward);
  return make_view(&type, inverse, x, &layout, out);
}

lk_status lk_transpose(lk_tensor *x, int64_t a, int64_t b, lk_tensor **out) {
  int first = 0, second = 0;
  LK_TRY(lk_shape_dim(&x->layout.shape, a, &first));
  LK_TRY(lk_shape_dim(&x->layout.shape, b, &second));
  lk_dims order = {.count = lk_tensor_ndim(x)};
  for (int dim = 0; dim < order.count; dim++) order.dim[dim] = dim;
  order.dim[first] = second;
  order.dim[second] = first;
  return lk_permute(x, &order, out);
}

/* The engine does the summing. */
static lk_status expand_backward(lk_node *node, lk_tensor *const *grad, lk_tensor **into) {
  (void)node;
  return lk_tensor_share(grad[0], &into[0]);
}

lk_status lk_expand(lk_tensor *x, const lk_shape *shape, lk_tensor **out) {
  static const lk_node_type type = {"expand", .backward = expand_backward,
                                    .differentiable_backward = expand_backward, .is_linear = true};
  lk_shape target = *shape;
  for (int back = 1; back <= LK_MIN(target.ndim, lk_tensor_ndim(x)); back++) {
    int64_t *size = &target.size[target.ndim - back];
    if (*size == -1) *size = lk_tensor_size(x, lk_tensor_ndim(x) - back);
  }
  LK_REQUIRE(lk_shape_expands_to(&x->layout.shape, &target),
             "shape %s cannot expand to %s: only sizes of 1 can grow", LK_SHAPE_TEXT(&x->layout.shape),
             LK_SHAPE_TEXT(shape));
  lk_layout layout = lk_layout_expand(&x->layout, &target);
  return make_view(&type, NULL, x, &layout, out);
}

LK_OP(reshape, "tensor x, shape shape -> tensor",
      "The same elements under another shape. One size may be -1.") {
  return lk_reshape(in[0].tensor, &in[1].shape, &out->tensor);
}

LK_OP(view, "tensor x, shape shape -> tensor", "Like reshape, but an error where that would copy.") {
  return reshape(in[0].tensor, &in[1].shape, false, &out->tensor);
}

LK_OP(flatten, "tensor x, index start_dim = 1, index end_dim = -1 -> tensor",
      "Joins a range of dimensions into one.") {
  return lk_flatten(in[0].tensor, in[1].index, in[2].index, &out->tensor);
}

LK_OP(unsqueeze, "tensor x, index dim -> tensor", "Inserts a dimension of size 1.") {
  return lk_unsqueeze(in[0].tensor, in[1].index, &out->tensor);
}

LK_OP(squeeze, "tensor x, dims? dim -> tensor", "Drops dimensions of size 1.") {
  return lk_squeeze(in[0].tensor, in[1].given ? &in[1].dims : NULL, &out->tensor);
}

LK_OP(permute, "tensor x, dims dims -> tensor", "Reorders the dimensions.") {
  return lk_permute(in[0].tensor, &in[1].dims, &out->tensor);
}

LK_OP(transpose, "tensor x, index dim0, index dim1 -> tensor", "Swaps two dimensions.") {
  return lk_transpose(in[0].tensor, in[1].index, in[2].index, &out->tensor);
}

LK_OP(t, "tensor x -> tensor", "The transpose of a matrix.") {
  LK_REQUIRE(lk_tensor_ndim(in[0].tensor) <= 2, "expected at most 2 dimensions, got shape %s; use transpose",
             LK_SHAPE_TEXT(&in[0].tensor->layout.shape));
  return lk_transpose(in[0].tensor, 0, -1, &out->tensor);
}

LK_OP(expand, "tensor x, shape shape -> tensor",
      "Repeats dimensions of size 1 without copying. -1 keeps a size.") {
  return lk_expand(in[0].tensor, &in[1].shape, &out->tensor);
}
