#include "ops/rearrange.h"

#include "device/capturing.h"
#include "ops/compose.h"
#include "ops/copy.h"
#include "ops/create.h"
#include "ops/index.h"
#include "ops/reduce.h"
#include "ops/scan.h"
#include "ops/search.h"
#include "ops/strided.h"
#include "ops/view.h"
#include "tensor/layout.h"

lk_status lk_flip(lk_tensor *x, const lk_dims *dims, lk_tensor **out) {
  unsigned flipped = 0;
  LK_AUTO lk_tensor *y = lk_tensor_retain(x);
  LK_AUTO lk_tensor *backwards = NULL;
  if (dims->count > 0) LK_TRY(lk_dims_resolve(dims, &x->layout.shape, &flipped));
  for (int dim = 0; x->numel > 0 && dim < lk_tensor_ndim(x); dim++) {
    if (!(flipped >> dim & 1U)) continue;
    lk_scalar last = lk_scalar_integer(lk_tensor_size(x, dim) - 1), minus_one = lk_scalar_integer(-1);
    LK_TRY(lk_arange(last, minus_one, minus_one, LK_INT64, x->storage->device, &backwards));
    LK_TRY(lk_index_select(y, dim, backwards, &y));
  }
  return y == x ? lk_clone(x, out) : lk_tensor_move(&y, out);
}

/* Makes `dim` `count` times as long, through a new dimension before or after it. It may give a view. */
static lk_status lengthen(lk_tensor **x, int dim, int64_t count, bool interleaved) {
  LK_REQUIRE(count >= 0, "a count of repeats must not be negative, got %lld", (long long)count);
  if (count == 1) return LK_OK;
  LK_TRY(lk_unsqueeze(*x, dim + interleaved, x));
  lk_shape shape = (*x)->layout.shape;
  shape.size[dim + interleaved] = count;
  LK_TRY(lk_expand(*x, &shape, x));
  return lk_flatten(*x, dim, dim + 1, x);
}

static lk_status apart_from(const lk_tensor *x, lk_tensor *y, lk_tensor **out) {
  bool is_shared = y->storage == x->storage || lk_layout_repeats(&y->layout);
  return is_shared ? lk_clone(y, out) : lk_tensor_share(y, out);
}

lk_status lk_tile(lk_tensor *x, const lk_shape *counts, lk_tensor **out) {
  LK_AUTO lk_tensor *y = lk_tensor_retain(x);
  while (lk_tensor_ndim(y) < counts->ndim) LK_TRY(lk_unsqueeze(y, 0, &y));
  int first = lk_tensor_ndim(y) - counts->ndim;
  for (int i = 0; i < counts->ndim; i++) LK_TRY(lengthen(&y, first + i, counts->size[i], false));
  return apart_from(x, y, out);
}

lk_status lk_repeat_interleave(lk_tensor *x, int64_t count, int64_t dim, lk_tensor **out) {
  int along = 0;
  LK_AUTO lk_tensor *y = lk_tensor_retain(x);
  LK_TRY(lk_shape_real_dim(&x->layout.shape, dim, &along));
  LK_TRY(lengthen(&y, along, count, true));
  return apart_from(x, y, out);
}

lk_status lk_diag(lk_tensor *x, int64_t diagonal, lk_tensor **out) {
  LK_REQUIRE(lk_tensor_ndim(x) == 1 || lk_tensor_ndim(x) == 2, "expected a vector or a matrix, got shape %s",
             LK_SHAPE_TEXT(&x->layout.shape));
  LK_AUTO lk_tensor *line = NULL;
  if (lk_tensor_ndim(x) == 2) {
    LK_TRY(lk_diagonal(x, diagonal, 0, 1, &line));
    return lk_clone(line, out);
  }
  LK_REQUIRE(diagonal >= -INT32_MAX && diagonal <= INT32_MAX, "diagonal %lld is too far from the main one",
             (long long)diagonal);
  int64_t size = x->numel + LK_MAX(diagonal, -diagonal);
  LK_AUTO lk_tensor *matrix = NULL;
  LK_TRY(lk_full(&(lk_shape){2, {size, size}}, lk_scalar_integer(0), x->dtype, x->storage->device, &matrix));
  LK_TRY(lk_diagonal(matrix, diagonal, 0, 1, &line));
  LK_TRY(lk_assign(line, LK_TENSOR(x)));
  return lk_tensor_move(&matrix, out);
}

LK_OP(flip, "tensor x, dims dims -> tensor", "A copy in which the order along some dimensions is reversed.") {
  return lk_flip(in[0].tensor, &in[1].dims, &out->tensor);
}

LK_OP(tile, "tensor x, shape dims -> tensor",
      "Copies of x side by side, so many along each of the last dimensions.") {
  return lk_tile(in[0].tensor, &in[1].shape, &out->tensor);
}

/* Gives each position of `counts`, that many times. The host waits to learn their sum, except in a captured
 * step that states it. */
static lk_status repeat_positions(lk_tensor *counts, const lk_value *total, lk_tensor **out) {
  LK_AUTO lk_tensor *ends = NULL;
  lk_scalar sum = lk_scalar_integer(total->integer);
  if (!total->given || !lk_is_capturing()) {
    LK_TRY(lk_check_range("each count of repeats", counts, 0, 0x1p53 / (double)LK_MAX(counts->numel, 1)));
    LK_TRY(lk_sum(counts, NULL, false, &ends));
    LK_TRY(lk_tensor_item(ends, &sum));
  }
  LK_TRY(lk_cumsum(counts, 0, &ends));
  LK_TRY(lk_count_up(sum.as.integer, counts, out));
  return lk_searchsorted(ends, *out, true, out);
}

static lk_status repeat_unevenly(lk_tensor *x, lk_tensor *repeats, int64_t dim, const lk_value *total,
                                 lk_tensor **out) {
  int along = 0;
  LK_TRY(lk_shape_real_dim(&x->layout.shape, dim, &along));
  LK_TRY(lk_check_integers("repeats", repeats));
  lk_shape shape = {1, {lk_tensor_size(x, along)}};
  LK_REQUIRE(lk_shape_expands_to(&repeats->layout.shape, &shape),
             "repeats has shape %s, but dimension %d of shape %s needs %s",
             LK_SHAPE_TEXT(&repeats->layout.shape), along + 1, LK_SHAPE_TEXT(&x->layout.shape),
             LK_SHAPE_TEXT(&shape));
  LK_AUTO lk_tensor *positions = NULL;
  LK_TRY(lk_expand(repeats, &shape, &positions));
  LK_TRY(repeat_positions(positions, total, &positions));
  return lk_index(x, along, positions, out);
}

LK_OP(repeat_interleave, "tensor x, integer|tensor? repeats, index? dim, *, integer? output_size -> tensor",
      "Each position along dim, or else each element, so many times in a row. Alone, x holds the counts for "
      "0, 1, 2...") {
  int dim = 0;
  LK_AUTO lk_tensor *x = lk_tensor_retain(in[0].tensor);
  if (!in[1].given) {
    LK_REQUIRE(lk_dtype_category(x->dtype) == 1 && !in[2].given, "argument repeats is missing: got nil");
    LK_TRY(lk_count_up(x->numel, x, &x));
  }
  LK_TRY(in[2].given ? lk_shape_real_dim(&x->layout.shape, in[2].index, &dim) : lk_flatten(x, 0, -1, &x));
  if (in[1].given && !in[1].is_tensor)
    LK_TRY(lk_repeat_interleave(x, in[1].integer, dim, &out->tensor));
  else
    LK_TRY(repeat_unevenly(x, in[in[1].given].tensor, dim, &in[3], &out->tensor));
  if (!in[1].given) LK_TRY(lk_cast(out->tensor, in[0].tensor->dtype, &out->tensor));
  LK_REQUIRE(!in[3].given || in[3].integer == lk_tensor_size(out->tensor, dim),
             "output_size is %lld, but the repeats add up to %lld", (long long)in[3].integer,
             (long long)lk_tensor_size(out->tensor, dim));
  return LK_OK;
}

LK_OP(diag, "tensor x, integer diagonal = 0 -> tensor",
      "A matrix with a vector on a diagonal, or a copy of a matrix's diagonal; 0 is the main one.") {
  return lk_diag(in[0].tensor, in[1].integer, &out->tensor);
}
