/* These ops are NumPy's ways to join and lay out tensors. They are made of other ops. */
#include "ops/compose.h"
#include "ops/copy.h"
#include "ops/create.h"
#include "ops/elementwise.h"
#include "ops/index.h"
#include "ops/join.h"
#include "ops/rearrange.h"
#include "ops/reduce.h"
#include "ops/slice.h"
#include "ops/view.h"
#include "tensor/layout.h"

typedef lk_status raiser(lk_tensor *x, lk_tensor **out);

static lk_status as_vector(lk_tensor *x, lk_tensor **out) {
  return lk_tensor_ndim(x) < 1 ? lk_unsqueeze(x, 0, out) : lk_tensor_share(x, out);
}

static lk_status as_rows(lk_tensor *x, lk_tensor **out) {
  return lk_tensor_ndim(x) < 2 ? lk_reshape(x, &(lk_shape){2, {1, x->numel}}, out) : lk_tensor_share(x, out);
}

static lk_status as_columns(lk_tensor *x, lk_tensor **out) {
  return lk_tensor_ndim(x) < 2 ? lk_reshape(x, &(lk_shape){2, {x->numel, 1}}, out) : lk_tensor_share(x, out);
}

static lk_status as_planes(lk_tensor *x, lk_tensor **out) {
  LK_TRY(as_rows(x, out));
  return lk_tensor_ndim(*out) < 3 ? lk_unsqueeze(*out, 2, out) : LK_OK;
}

static lk_status raise_each(raiser *raise, const lk_tensor_list *parts, lk_tensor_list *out) {
  LK_REQUIRE(parts->count > 0, "the list of tensors is empty");
  LK_TRY(lk_tensor_list_new(parts->count, out));
  for (int64_t i = 0; i < parts->count; i++) LK_TRY(raise(parts->items[i], &out->items[i]));
  return LK_OK;
}

static lk_status call_at_least(raiser *raise, const lk_tensor_list *parts, lk_results *out) {
  return parts->count == 1 ? raise(parts->items[0], &out->tensor) : raise_each(raise, parts, &out->list);
}

#define AT_LEAST "tensors tensors -> tensor|tensors"

LK_OP(atleast_1d, AT_LEAST, "A scalar as a vector, and any other tensor as it is. Several give a list.") {
  return call_at_least(as_vector, &in[0].tensors, out);
}

LK_OP(atleast_2d, AT_LEAST, "A scalar or a vector as a row, and any other tensor as it is.") {
  return call_at_least(as_rows, &in[0].tensors, out);
}

LK_OP(atleast_3d, AT_LEAST, "atleast_2d, with a last dimension of size 1 added to a matrix.") {
  return call_at_least(as_planes, &in[0].tensors, out);
}

static lk_status join_raised(raiser *raise, const lk_tensor_list *parts, int64_t dim, lk_tensor **out) {
  LK_AUTO_LIST lk_tensor_list raised = {0};
  LK_TRY(raise_each(raise, parts, &raised));
  return lk_cat(&raised, dim, out);
}

LK_OP(hstack, "tensors tensors -> tensor", "Joins vectors end to end, and other tensors along dimension 2.") {
  const lk_tensor_list *parts = &in[0].tensors;
  return join_raised(as_vector, parts, parts->count > 0 && lk_tensor_ndim(parts->items[0]) > 1, &out->tensor);
}

LK_OP(vstack, "tensors tensors -> tensor", "Joins tensors along dimension 1. A vector is a row.") {
  return join_raised(as_rows, &in[0].tensors, 0, &out->tensor);
}

LK_OP(dstack, "tensors tensors -> tensor", "Joins tensors along dimension 3, after atleast_3d.") {
  return join_raised(as_planes, &in[0].tensors, 2, &out->tensor);
}

LK_OP(column_stack, "tensors tensors -> tensor", "Joins tensors along dimension 2. A vector is a column.") {
  return join_raised(as_columns, &in[0].tensors, 1, &out->tensor);
}

LK_OP(broadcast_tensors, "tensors tensors -> tensors",
      "Each tensor, expanded to the shape that they broadcast to.") {
  const lk_tensor_list *parts = &in[0].tensors;
  lk_shape shape = {0};
  for (int64_t i = 0; i < parts->count; i++)
    LK_TRY(lk_shape_broadcast(&shape, &parts->items[i]->layout.shape, &shape));
  LK_TRY(lk_tensor_list_new(parts->count, &out->list));
  for (int64_t i = 0; i < parts->count; i++) LK_TRY(lk_expand(parts->items[i], &shape, &out->list.items[i]));
  return LK_OK;
}

/* Gives `block` with zeros on both sides, in a strip that is `width` wide. */
static lk_status strip_of(lk_tensor *block, int64_t left, int64_t width, lk_tensor **out) {
  int64_t rows = lk_tensor_size(block, 0), right = width - left - lk_tensor_size(block, 1);
  LK_AUTO_LIST lk_tensor_list parts = {0};
  LK_TRY(lk_tensor_list_new(3, &parts));
  lk_scalar zero = lk_scalar_integer(0);
  LK_TRY(lk_full(&(lk_shape){2, {rows, left}}, zero, block->dtype, block->storage->device, &parts.items[0]));
  lk_tensor_share(block, &parts.items[1]);
  LK_TRY(lk_full(&(lk_shape){2, {rows, right}}, zero, block->dtype, block->storage->device, &parts.items[2]));
  return lk_cat(&parts, 1, out);
}

LK_OP(block_diag, "tensors tensors -> tensor",
      "A matrix with these matrices along its diagonal, and zeros elsewhere.") {
  LK_AUTO_LIST lk_tensor_list blocks = {0};
  LK_TRY(raise_each(as_rows, &in[0].tensors, &blocks));
  int64_t width = 0;
  for (int64_t i = 0; i < blocks.count; i++) {
    LK_REQUIRE(lk_tensor_ndim(blocks.items[i]) == 2,
               "tensor %lld has shape %s, but a block has at most 2 dimensions", lk_ordinal(i),
               LK_SHAPE_TEXT(&blocks.items[i]->layout.shape));
    LK_REQUIRE(!__builtin_add_overflow(width, lk_tensor_size(blocks.items[i], 1), &width),
               "the result is too large");
  }
  for (int64_t i = 0, left = 0; i < blocks.count; i++) {
    int64_t columns = lk_tensor_size(blocks.items[i], 1);
    LK_TRY(strip_of(blocks.items[i], left, width, &blocks.items[i]));
    left += columns;
  }
  return lk_cat(&blocks, 0, &out->tensor);
}

LK_OP(cartesian_prod, "tensors tensors -> tensor",
      "A row for each way to take one element from each vector. One vector gives itself.") {
  const lk_tensor_list *vectors = &in[0].tensors;
  lk_shape grid = {0};
  for (int64_t i = 0; i < vectors->count; i++) {
    LK_REQUIRE(lk_tensor_ndim(vectors->items[i]) == 1, "tensor %lld has shape %s, but each must be a vector",
               lk_ordinal(i), LK_SHAPE_TEXT(&vectors->items[i]->layout.shape));
    LK_TRY(lk_shape_insert(&grid, grid.ndim, vectors->items[i]->numel));
  }
  if (vectors->count == 1) return lk_tensor_share(vectors->items[0], &out->tensor);
  LK_AUTO_LIST lk_tensor_list columns = {0};
  LK_TRY(lk_tensor_list_new(vectors->count, &columns));
  for (int dim = 0; dim < grid.ndim; dim++) {
    lk_shape line = grid;
    for (int other = 0; other < grid.ndim; other++) line.size[other] = other == dim ? grid.size[dim] : 1;
    lk_tensor **column = &columns.items[dim];
    LK_TRY(lk_reshape(vectors->items[dim], &line, column));
    LK_TRY(lk_expand(*column, &grid, column));
    LK_TRY(lk_flatten(*column, 0, -1, column));
  }
  return lk_stack(&columns, 1, &out->tensor);
}

static lk_status flip_along(lk_tensor *x, int64_t dim, lk_tensor **out) {
  int along = 0;
  LK_TRY(lk_shape_real_dim(&x->layout.shape, dim, &along));
  return lk_flip(x, &(lk_dims){1, {along}}, out);
}

LK_OP(flipud, "tensor x -> tensor", "flip along dimension 1.") {
  return flip_along(in[0].tensor, 0, &out->tensor);
}

LK_OP(fliplr, "tensor x -> tensor", "flip along dimension 2.") {
  return flip_along(in[0].tensor, 1, &out->tensor);
}

LK_OP(rot90, "tensor x, integer k = 1, dims? dims -> tensor",
      "A copy that is turned k quarter turns, from the first of two dimensions toward the second.") {
  lk_tensor *x = in[0].tensor;
  lk_dims plane = in[2].given ? in[2].dims : (lk_dims){2, {0, 1}};
  unsigned distinct = 0;
  LK_REQUIRE(plane.count == 2, "dims must be two dimensions, got %d", plane.count);
  LK_TRY(lk_dims_resolve(&plane, &x->layout.shape, &distinct));
  uint64_t turns = (uint64_t)in[1].integer % 4;
  if (turns % 2 == 0) return turns ? lk_flip(x, &plane, &out->tensor) : lk_clone(x, &out->tensor);
  LK_AUTO lk_tensor *swapped = NULL;
  LK_TRY(lk_transpose(x, plane.dim[0], plane.dim[1], &swapped));
  return flip_along(swapped, plane.dim[turns == 3], &out->tensor);
}

LK_OP(sum_to_size, "tensor x, shape shape -> tensor",
      "The sum over the dimensions along which shape expands to x.") {
  lk_tensor *x = in[0].tensor;
  const lk_shape *shape = &in[1].shape;
  LK_REQUIRE(lk_shape_expands_to(shape, &x->layout.shape), "shape %s does not expand to shape %s",
             LK_SHAPE_TEXT(shape), LK_SHAPE_TEXT(&x->layout.shape));
  if (shape->ndim == 0) return lk_sum(x, NULL, false, &out->tensor);
  lk_dims summed = {0};
  for (int dim = 0, added = lk_tensor_ndim(x) - shape->ndim; dim < lk_tensor_ndim(x); dim++) {
    if (dim < added || shape->size[dim - added] != lk_tensor_size(x, dim)) summed.dim[summed.count++] = dim;
  }
  if (summed.count == 0) return lk_tensor_share(x, &out->tensor);
  LK_TRY(lk_sum(x, &summed, true, &out->tensor));
  return lk_reshape(out->tensor, shape, &out->tensor);
}

LK_OP(take, "tensor x, tensor index -> tensor",
      "The elements that index names, counting through all of x from 0.") {
  LK_REQUIRE(in[1].tensor->dtype != LK_BOOL, "an index must be an integer tensor such as int64, got bool");
  LK_AUTO lk_tensor *flat = NULL;
  LK_TRY(lk_flatten(in[0].tensor, 0, -1, &flat));
  return lk_index(flat, 0, in[1].tensor, &out->tensor);
}
