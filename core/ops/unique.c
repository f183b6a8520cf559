/* These ops drop repeats. An item is an element or, along a dimension, a whole slice. A run is a stretch of
 * equal neighbours. The number of runs depends on the values, so the host waits for the device. */
#include "autograd/autograd.h"
#include "ops/compose.h"
#include "ops/copy.h"
#include "ops/create.h"
#include "ops/dimensions.h"
#include "ops/elementwise.h"
#include "ops/index.h"
#include "ops/reduce.h"
#include "ops/scan.h"
#include "ops/slice.h"
#include "ops/sort.h"
#include "ops/view.h"
#include "tensor/copy.h"

/* Stable sorts by each column, from the last, put the rows in lexicographic order. */
static lk_status order_rows(lk_tensor *rows, bool sorts, lk_tensor **order) {
  LK_TRY(lk_count_up(lk_tensor_size(rows, 0), rows, order));
  for (int64_t column = lk_tensor_size(rows, 1) - 1; sorts && rows->numel > 0 && column >= 0; column--) {
    LK_AUTO lk_tensor *keys = NULL;
    LK_TRY(lk_select(rows, 1, column, &keys));
    LK_TRY(lk_index_select(keys, 0, *order, &keys));
    LK_TRY(lk_argsort(keys, 0, false, NULL, &keys));
    LK_TRY(lk_index_select(*order, 0, keys, order));
  }
  return LK_OK;
}

static lk_status mark_starts_of_runs(lk_tensor *rows, lk_tensor **out) {
  int64_t count = lk_tensor_size(rows, 0);
  LK_TRY(lk_full(&(lk_shape){1, {count}}, lk_scalar_bool(true), LK_BOOL, rows->storage->device, out));
  if (count < 2) return LK_OK;
  LK_AUTO lk_tensor *later = NULL;
  LK_AUTO lk_tensor *differs = NULL;
  LK_TRY(lk_narrow(rows, 0, 0, count - 1, &differs));
  LK_TRY(lk_narrow(rows, 0, 1, count - 1, &later));
  LK_TRY(LK_APPLY(ne, &differs, LK_TENSOR(later), LK_TENSOR(differs)));
  LK_TRY(lk_any(differs, &(lk_dims){1, {1}}, false, &differs));
  LK_TRY(lk_narrow(*out, 0, 1, count - 1, &later));
  return lk_assign(later, LK_TENSOR(differs));
}

static lk_status count_items(lk_tensor *runs, int64_t run_count, lk_tensor **out) {
  LK_AUTO lk_tensor *ones = NULL;
  LK_TRY(lk_full(&runs->layout.shape, lk_scalar_integer(1), LK_INT64, runs->storage->device, &ones));
  return lk_scatter_into_zeros(&(lk_shape){1, {run_count}}, 0, runs, ones, out);
}

/* `in` holds return_inverse, return_counts and dim. */
static lk_status drop_repeats(lk_tensor *x, bool sorts, const lk_value in[3], lk_results *out) {
  LK_NO_GRAD();
  LK_AUTO lk_tensor *items = lk_tensor_retain(x);
  LK_AUTO lk_tensor *rows = NULL;
  LK_AUTO lk_tensor *order = NULL;
  LK_AUTO lk_tensor *starts = NULL;
  LK_AUTO lk_tensor *firsts = NULL;
  int dim = 0;
  LK_TRY(in[2].given ? lk_shape_real_dim(&x->layout.shape, in[2].index, &dim) : lk_flatten(x, 0, -1, &items));
  LK_TRY(lk_movedim(items, &(lk_dims){1, {dim}}, &(lk_dims){1, {0}}, &rows));
  const lk_shape *shape = &rows->layout.shape;
  LK_TRY(lk_reshape(rows, &(lk_shape){2, {shape->size[0], lk_shape_product(shape, 1, shape->ndim)}}, &rows));
  /* An expanded tensor may have more columns than could ever be sorted. Copying it fails at once. */
  LK_TRY(lk_contiguous(rows, &rows));
  LK_TRY(order_rows(rows, sorts, &order));
  if (sorts) LK_TRY(lk_index_select(rows, 0, order, &rows));
  LK_TRY(mark_starts_of_runs(rows, &starts));
  LK_TRY(lk_index(order, 0, starts, &firsts));
  LK_TRY(lk_index_select(items, dim, firsts, &out->tensor));
  if (!in[0].flag && !in[1].flag) return LK_OK;

  LK_AUTO lk_tensor *runs = NULL;
  LK_TRY(lk_cumsum(starts, 0, &runs));
  LK_TRY(LK_APPLY(sub, &runs, LK_TENSOR(runs), LK_INTEGER(1)));
  if (in[0].flag) LK_TRY(lk_scatter(runs, 0, order, LK_TENSOR(runs), &out->second));
  if (in[0].flag && !in[2].given) LK_TRY(lk_tensor_reshaped(out->second, &x->layout.shape, &out->second));
  return in[1].flag ? count_items(runs, firsts->numel, in[0].flag ? &out->third : &out->second) : LK_OK;
}

#define OPTIONS \
  "bool return_inverse = false, bool return_counts = false, index? dim -> tensor, tensor?, tensor?"

/* `sorted` only permits a weaker order, so it changes nothing. */
LK_OP(unique, "tensor x, bool sorted = true, " OPTIONS,
      "The distinct elements, or slices along dim, in order. If asked, also where each of x's went, and the "
      "counts.") {
  return drop_repeats(in[0].tensor, true, in + 2, out);
}

LK_OP(unique_consecutive, "tensor x, " OPTIONS,
      "Like unique, but it drops only repeats that are neighbours.") {
  return drop_repeats(in[0].tensor, false, in + 1, out);
}
