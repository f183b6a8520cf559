#include "ops/strided.h"

#include "autograd/graph.h"
#include "ops/compose.h"
#include "ops/copy.h"
#include "ops/create.h"
#include "ops/dimensions.h"
#include "ops/join.h"
#include "ops/reduce.h"
#include "ops/view.h"

enum { MOST_PIECES = 1 << 20 };

/* A pattern describes a view whatever the strides of its input, so that backward can take it of a gradient.
 */
typedef struct pattern {
  lk_shape input;
  int dim;                   /* of windows; a diagonal is that of the last two dimensions, which are square */
  int64_t count, size, step; /* of windows */
  bool is_diagonal;
} pattern;

static lk_layout apply_pattern(const pattern *how, lk_layout layout) {
  int last = layout.shape.ndim - 1;
  if (how->is_diagonal) {
    layout.stride[last - 1] += layout.stride[last];
    layout.shape.ndim--;
    return layout;
  }
  layout.shape.size[layout.shape.ndim++] = how->size;
  layout.stride[last + 1] = layout.stride[how->dim];
  layout.shape.size[how->dim] = how->count;
  if (how->count > 1) layout.stride[how->dim] *= how->step;
  return layout;
}

static lk_status view_by(lk_tensor *x, pattern how, lk_tensor **out);

static lk_status pattern_backward(lk_node *node, lk_tensor *const *grad, lk_tensor **into) {
  const pattern *how = node->state;
  LK_AUTO lk_tensor *viewed = NULL;
  LK_TRY(lk_full(&how->input, lk_scalar_integer(0), grad[0]->dtype, grad[0]->storage->device, &into[0]));
  LK_TRY(view_by(into[0], *how, &viewed));
  return lk_assign(viewed, LK_TENSOR(grad[0]));
}

static lk_status view_by(lk_tensor *x, pattern how, lk_tensor **out) {
  static const lk_node_type type = {"unfold", sizeof(pattern), .backward = pattern_backward,
                                    .is_linear = true, .differentiable_backward = pattern_backward};
  LK_AUTO lk_tensor *view = NULL;
  lk_node *node = NULL;
  how.input = x->layout.shape;
  LK_TRY(lk_tensor_alias(x, apply_pattern(&how, x->layout), &view));
  LK_TRY(lk_node_record_view(&type, x, view, &node));
  if (node) *(pattern *)node->state = how;
  if (node && how.is_diagonal) node->name = "diagonal";
  return lk_tensor_move(&view, out);
}

lk_status lk_diagonal(lk_tensor *x, int64_t offset, int64_t first, int64_t second, lk_tensor **out) {
  LK_REQUIRE(lk_tensor_ndim(x) >= 2, "expected at least 2 dimensions, got shape %s",
             LK_SHAPE_TEXT(&x->layout.shape));
  LK_AUTO lk_tensor *y = NULL;
  LK_TRY(lk_movedim(x, &(lk_dims){2, {first, second}}, &(lk_dims){2, {-2, -1}}, &y));
  int64_t rows = lk_tensor_size(y, lk_tensor_ndim(y) - 2), columns = lk_tensor_size(y, lk_tensor_ndim(y) - 1);
  offset = LK_MAX(-rows, LK_MIN(offset, columns));
  int64_t row = LK_MAX(-offset, 0), column = LK_MAX(offset, 0), length = LK_MIN(rows - row, columns - column);
  if (length < rows) LK_TRY(lk_narrow(y, -2, row, length, &y));
  if (length < columns) LK_TRY(lk_narrow(y, -1, column, length, &y));
  return view_by(y, (pattern){.is_diagonal = true}, out);
}

/* Overlapping windows are joined from pieces that do not overlap, which also gives their gradient one order
 * of summing. A piece is either one whole window, or `step` elements of every window, whichever needs fewer.
 */
static lk_status join_windows(lk_tensor *x, pattern whole, lk_tensor **out) {
  int64_t parts = LK_CEIL_DIV(whole.size, whole.step), count = LK_MIN(whole.count, parts);
  LK_REQUIRE(count <= MOST_PIECES, "%lld windows of %lld elements are too many", (long long)whole.count,
             (long long)whole.size);
  LK_AUTO_LIST lk_tensor_list pieces = {0};
  LK_TRY(lk_tensor_list_new(count, &pieces));
  for (int64_t i = 0; i < count; i++) {
    pattern piece = whole;
    if (count == parts)
      piece.size = LK_MIN(whole.step, whole.size - i * whole.step);
    else
      piece.count = 1;
    LK_TRY(lk_narrow(x, whole.dim, i * whole.step, (piece.count - 1) * whole.step + piece.size,
                     &pieces.items[i]));
    LK_TRY(view_by(pieces.items[i], piece, &pieces.items[i]));
  }
  return lk_cat(&pieces, count == parts ? -1 : whole.dim, out);
}

lk_status lk_unfold(lk_tensor *x, int64_t dim, int64_t size, int64_t step, lk_tensor **out) {
  lk_shape shape = x->layout.shape;
  pattern how = {.size = size, .step = step};
  LK_TRY(lk_shape_dim(&shape, dim, &how.dim));
  int64_t length = shape.ndim > 0 ? shape.size[how.dim] : 1;
  LK_REQUIRE(step >= 1, "the step must be at least 1, got %lld", (long long)step);
  LK_REQUIRE(size >= 0 && size <= length, "a window of %lld does not fit dimension %d of shape %s",
             (long long)size, how.dim + 1, LK_SHAPE_TEXT(&shape));
  if (shape.ndim == 0) return lk_expand(x, &(lk_shape){1, {size}}, out);
  LK_TRY(lk_shape_insert(&shape, shape.ndim, size));
  how.count = (length - size) / step + 1;
  return how.count > 1 && size > step ? join_windows(x, how, out) : view_by(x, how, out);
}

LK_OP(diagonal, "tensor x, integer offset = 0, index dim1 = 1, index dim2 = 2 -> tensor",
      "A view of a diagonal of two dimensions, as the last one; 0 is the main diagonal.") {
  return lk_diagonal(in[0].tensor, in[1].integer, in[2].index, in[3].index, &out->tensor);
}

LK_OP(trace, "tensor x -> tensor", "The sum of a matrix's diagonal.") {
  LK_REQUIRE(lk_tensor_ndim(in[0].tensor) == 2, "expected a matrix, got shape %s",
             LK_SHAPE_TEXT(&in[0].tensor->layout.shape));
  LK_TRY(lk_diagonal(in[0].tensor, 0, 0, 1, &out->tensor));
  return lk_sum(out->tensor, NULL, false, &out->tensor);
}

LK_OP(unfold, "tensor x, index dimension, integer size, integer step -> tensor",
      "The windows of that size and step, with their elements in a new last dimension. It copies if they "
      "overlap.") {
  return lk_unfold(in[0].tensor, in[1].index, in[2].integer, in[3].integer, &out->tensor);
}
