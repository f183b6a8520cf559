/* The indexed dimensions are moved together and joined, so that one vector of positions stands for all
 * indices. */
#include "ops/advanced_index.h"

#include "ops/compose.h"
#include "ops/copy.h"
#include "ops/create.h"
#include "ops/elementwise.h"
#include "ops/index.h"
#include "ops/mask.h"
#include "ops/nonzero.h"
#include "ops/view.h"
#include "tensor/layout.h"

typedef struct selection {
  lk_tensor *table;              /* x, and then x with its indexed dimensions joined at `dim` */
  lk_tensor *along[LK_MAX_DIMS]; /* the integers for each dimension of x, or NULL */
  lk_tensor *positions;          /* along `dim` */
  int dim;
  lk_dims order;     /* of the dimensions before they are joined */
  lk_shape unjoined; /* their sizes */
  lk_shape shape;    /* of x[indices] */
} selection;

static void release_selection(selection *chosen) {
  lk_tensor_release(chosen->table);
  lk_tensor_release(chosen->positions);
  for (int dim = 0; dim < LK_MAX_DIMS; dim++) lk_tensor_release(chosen->along[dim]);
}

#define AUTO_SELECTION __attribute__((cleanup(release_selection)))

/* A mask with no dimensions keeps or drops everything, along a new dimension. */
static lk_status add_mask(selection *chosen, lk_tensor *mask, int *dim) {
  const lk_shape *shape = &mask->layout.shape;
  if (shape->ndim == 0) LK_TRY(lk_unsqueeze(chosen->table, *dim, &chosen->table));
  bool fits = *dim + shape->ndim <= lk_tensor_ndim(chosen->table);
  for (int d = 0; fits && d < shape->ndim; d++)
    fits = shape->size[d] == lk_tensor_size(chosen->table, *dim + d);
  LK_REQUIRE(fits, "a mask of shape %s does not match shape %s from dimension %d", LK_SHAPE_TEXT(shape),
             LK_SHAPE_TEXT(&chosen->table->layout.shape), *dim + 1);
  LK_AUTO_LIST lk_tensor_list columns = {0};
  LK_TRY(lk_nonzero_by_dimension(mask, &columns));
  for (int64_t i = 0; i < columns.count; i++) lk_tensor_share(columns.items[i], &chosen->along[(*dim)++]);
  return LK_OK;
}

static lk_status assign_dimensions(selection *chosen, const lk_tensor_list *indices) {
  int dim = 0;
  for (int64_t i = 0; i < indices->count; i++) {
    lk_tensor *index = indices->items[i];
    if (index && index->dtype == LK_BOOL) {
      LK_TRY(add_mask(chosen, index, &dim));
      continue;
    }
    LK_REQUIRE(dim < lk_tensor_ndim(chosen->table), "too many indices for shape %s",
               LK_SHAPE_TEXT(&chosen->table->layout.shape));
    if (index) LK_TRY(lk_check_integers("an index", index));
    lk_tensor_share(index, &chosen->along[dim++]);
  }
  return LK_OK;
}

/* Returns how many whole dimensions come before the indices' shape. A scalar index acts as a number does, and
 * so has no say in that. */
static int place_of_indices(const selection *chosen) {
  int place = -1, whole = 0;
  for (int dim = 0; dim < lk_tensor_ndim(chosen->table); dim++) {
    const lk_tensor *index = chosen->along[dim];
    whole += !index;
    if (!index || lk_tensor_ndim(index) == 0) continue;
    if (place >= 0 && place != whole) return 0;
    place = whole;
  }
  return LK_MAX(place, 0);
}

static lk_status broadcast_indices(const selection *chosen, lk_shape *out) {
  *out = (lk_shape){0};
  for (int dim = 0; dim < lk_tensor_ndim(chosen->table); dim++) {
    if (!chosen->along[dim]) continue;
    lk_shape before = *out, shape = chosen->along[dim]->layout.shape;
    LK_REQUIRE(lk_shape_broadcast(&before, &shape, out) == LK_OK,
               "the indices for dimension %d have shape %s, which does not broadcast with the %s of the "
               "earlier ones",
               dim + 1, LK_SHAPE_TEXT(&shape), LK_SHAPE_TEXT(&before));
  }
  return LK_OK;
}

/* Each index is looked up among its dimension's positions. That checks its range and resolves a negative one,
 * with no wait for the device. */
static lk_status join_indices(selection *chosen) {
  for (int dim = 0; dim < lk_tensor_ndim(chosen->table); dim++) {
    if (!chosen->along[dim]) continue;
    int64_t size = lk_tensor_size(chosen->table, dim);
    LK_AUTO lk_tensor *checked = NULL;
    LK_TRY(lk_count_up(size, chosen->table, &checked));
    LK_TRY(lk_index(checked, 0, chosen->along[dim], &checked));
    if (chosen->positions)
      LK_TRY(
          LK_APPLY(add_scaled, &checked, LK_TENSOR(checked), LK_TENSOR(chosen->positions), LK_INTEGER(size)));
    lk_tensor_move(&checked, &chosen->positions);
  }
  return chosen->positions ? lk_flatten(chosen->positions, 0, -1, &chosen->positions)
                           : LK_FAIL(LK_ERROR_ARGUMENT, "the list of indices is empty");
}

static lk_status join_dimensions(selection *chosen) {
  int ndim = lk_tensor_ndim(chosen->table), indexed = 0;
  for (int dim = 0; dim < ndim; dim++) indexed += chosen->along[dim] != NULL;
  chosen->order.count = ndim;
  for (int dim = 0, whole = 0, next = chosen->dim; dim < ndim; dim++) {
    int place = chosen->along[dim] ? next++ : whole + (whole < chosen->dim ? 0 : indexed);
    whole += !chosen->along[dim];
    chosen->order.dim[place] = dim;
  }
  LK_TRY(lk_permute(chosen->table, &chosen->order, &chosen->table));
  chosen->unjoined = chosen->table->layout.shape;
  return lk_flatten(chosen->table, chosen->dim, chosen->dim + indexed - 1, &chosen->table);
}

static lk_status choose(lk_tensor *x, const lk_tensor_list *indices, selection *chosen) {
  lk_shape broadcast;
  lk_tensor_share(x, &chosen->table);
  LK_TRY(assign_dimensions(chosen, indices));
  LK_TRY(broadcast_indices(chosen, &broadcast));
  chosen->dim = place_of_indices(chosen);
  LK_TRY(join_indices(chosen));
  LK_TRY(join_dimensions(chosen));
  chosen->shape = chosen->table->layout.shape;
  lk_shape_remove(&chosen->shape, chosen->dim);
  for (int d = 0; d < broadcast.ndim; d++)
    LK_TRY(lk_shape_insert(&chosen->shape, chosen->dim + d, broadcast.size[d]));
  return LK_OK;
}

lk_status lk_index_by(lk_tensor *x, const lk_tensor_list *indices, lk_tensor **out) {
  AUTO_SELECTION selection chosen = {0};
  LK_AUTO lk_tensor *y = NULL;
  LK_TRY(choose(x, indices, &chosen));
  LK_TRY(lk_index_select(chosen.table, chosen.dim, chosen.positions, &y));
  return lk_reshape(y, &chosen.shape, out);
}

/* Puts or adds whole slices along `dim`. `source` is a number, or has a slice for each of the positions. */
static lk_status write_slices(lk_tensor *x, int dim, lk_tensor *positions, lk_operand source, bool adds,
                              lk_tensor **out) {
  LK_AUTO lk_tensor *spread = NULL;
  lk_shape shape = x->layout.shape, lone = shape;
  for (int d = 0; d < shape.ndim; d++) lone.size[d] = 1;
  lone.size[dim] = shape.size[dim] = positions->numel;
  LK_TRY(lk_cast(positions, LK_INT64, &spread));
  LK_TRY(lk_reshape(spread, &lone, &spread));
  LK_TRY(lk_expand(spread, &shape, &spread));
  return (adds ? lk_scatter_add : lk_scatter)(x, dim, spread, source, out);
}

lk_status lk_index_put(lk_tensor *x, const lk_tensor_list *indices, lk_operand values, bool accumulate,
                       lk_tensor **out) {
  AUTO_SELECTION selection chosen = {0};
  LK_AUTO lk_tensor *y = NULL;
  LK_TRY(choose(x, indices, &chosen));
  lk_shape slices = chosen.table->layout.shape;
  slices.size[chosen.dim] = chosen.positions->numel;
  LK_TRY(lk_tensor_new(&chosen.shape, x->dtype, x->storage->device, &y));
  LK_TRY(lk_assign(y, values));
  LK_TRY(lk_reshape(y, &slices, &y));
  LK_TRY(write_slices(chosen.table, chosen.dim, chosen.positions, LK_TENSOR(y), accumulate, &y));

  lk_dims inverse = {.count = chosen.order.count};
  for (int dim = 0; dim < inverse.count; dim++) inverse.dim[chosen.order.dim[dim]] = dim;
  LK_TRY(lk_reshape(y, &chosen.unjoined, &y));
  LK_TRY(lk_permute(y, &inverse, &y));
  LK_TRY(lk_contiguous(y, &y));
  return lk_reshape(y, &x->layout.shape, out);
}

LK_OP_AND_IN_PLACE(index_put, "tensor x, tensors indices, operand values, bool accumulate = false -> tensor",
                   "x, with values put at x[indices], or added there.") {
  return lk_index_put(in[0].tensor, &in[1].tensors, in[2].operand, in[3].flag, &out->tensor);
}

/* The rest write slices along one dimension. A scalar x is treated as a vector. */

static lk_status check_source(const lk_tensor *x, int dim, const lk_tensor *index, const lk_tensor *source) {
  lk_shape expected = x->layout.shape;
  if (expected.ndim > 0) expected.size[dim] = index->numel;
  bool is_lone = lk_tensor_ndim(x) <= 1 && lk_tensor_ndim(source) <= 1 && source->numel == 1;
  LK_REQUIRE(is_lone ? index->numel == 1 : lk_shape_equal(&expected, &source->layout.shape),
             "source has shape %s, but %lld indices along dimension %d of shape %s need %s",
             LK_SHAPE_TEXT(&source->layout.shape), (long long)index->numel, dim + 1,
             LK_SHAPE_TEXT(&x->layout.shape), LK_SHAPE_TEXT(&expected));
  LK_REQUIRE(source->dtype == x->dtype, "source is %s, but x is %s; convert one with :to",
             lk_dtype_name(source->dtype), lk_dtype_name(x->dtype));
  return LK_OK;
}

static lk_status check_slices(const lk_value *in, int *dim) {
  const lk_tensor *index = in[2].tensor;
  LK_REQUIRE(lk_tensor_ndim(index) <= 1, "the index must be a vector, got shape %s",
             LK_SHAPE_TEXT(&index->layout.shape));
  LK_TRY(lk_check_integers("the index", index));
  return lk_shape_dim(&in[0].tensor->layout.shape, in[1].index, dim);
}

static lk_status at_least_vector(lk_tensor *x, lk_tensor **out) {
  return lk_tensor_ndim(x) > 0 ? lk_tensor_share(x, out) : lk_unsqueeze(x, 0, out);
}

static lk_status write_source(const lk_value *in, lk_tensor *source, bool adds, lk_results *out) {
  lk_tensor *x = in[0].tensor;
  int dim = 0;
  LK_AUTO lk_tensor *table = NULL;
  LK_AUTO lk_tensor *slices = NULL;
  LK_TRY(check_slices(in, &dim));
  LK_TRY(check_source(x, dim, in[2].tensor, source));
  LK_TRY(at_least_vector(x, &table));
  LK_TRY(at_least_vector(source, &slices));
  LK_TRY(write_slices(table, dim, in[2].tensor, LK_TENSOR(slices), adds, &out->tensor));
  return table == x ? LK_OK : lk_reshape(out->tensor, &x->layout.shape, &out->tensor);
}

#define SLICES "tensor x, index dim, tensor index, "

LK_OP_AND_IN_PLACE(
    index_add, SLICES "tensor source, *, number alpha = 1 -> tensor",
    "x, with alpha times each slice of source added to the slice along dim that index names.") {
  LK_AUTO lk_tensor *source = lk_tensor_retain(in[3].tensor);
  lk_operand alpha;
  LK_TRY(lk_coefficient("alpha", in[4].number, source->dtype, &alpha));
  if (in[4].number != 1) LK_TRY(LK_APPLY(mul, &source, LK_TENSOR(source), alpha));
  return write_source(in, source, true, out);
}

LK_OP_AND_IN_PLACE(index_copy, SLICES "tensor source -> tensor",
                   "x, with each slice of source put at the slice along dim that index names.") {
  return write_source(in, in[3].tensor, false, out);
}

/* Going through a mask gives a repeated index the value's gradient only once. */
LK_OP_AND_IN_PLACE(index_fill, SLICES "operand value -> tensor",
                   "x, with value in the slices along dim that index names.") {
  lk_tensor *x = in[0].tensor;
  int dim = 0;
  LK_TRY(check_slices(in, &dim));
  lk_shape shape = x->layout.shape;
  for (int d = 0; d < shape.ndim; d++) shape.size[d] = d == dim ? shape.size[d] : 1;
  LK_AUTO lk_tensor *mask = NULL;
  LK_TRY(lk_full(&(lk_shape){1, {shape.ndim > 0 ? shape.size[dim] : 1}}, lk_scalar_bool(false), LK_BOOL,
                 x->storage->device, &mask));
  LK_TRY(lk_index_assign(mask, 0, in[2].tensor, LK_INTEGER(1)));
  LK_TRY(lk_reshape(mask, &shape, &mask));
  return lk_masked_fill(x, mask, in[3].operand, &out->tensor);
}
