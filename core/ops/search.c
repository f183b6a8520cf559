#include "ops/search.h"

#include "autograd/autograd.h"
#include "kernels/search.h"
#include "ops/compose.h"
#include "ops/create.h"
#include "ops/elementwise.h"
#include "ops/index.h"
#include "ops/mask.h"
#include "ops/sort.h"
#include "ops/view.h"
#include "tensor/copy.h"

#include <math.h>
#include <string.h>

static lk_kernel search_kernel = {.name = "search"};

/* Rounds to the dtype in which the two are compared, and then widens for the kernel. */
static lk_status comparable(lk_tensor *x, lk_dtype dtype, lk_tensor **out) {
  LK_AUTO lk_tensor *rounded = lk_tensor_retain(x);
  if (lk_dtype_is_floating(dtype)) LK_TRY(lk_tensor_cast(&rounded, dtype));
  return lk_tensor_dense(rounded, lk_dtype_widened(dtype), out);
}

lk_status lk_searchsorted(lk_tensor *sorted, lk_tensor *values, bool after_equals, lk_tensor **out) {
  const lk_shape *table = &sorted->layout.shape, *shape = &values->layout.shape;
  LK_TRY(lk_tensor_check_same_device(sorted, values));
  bool fits = table->ndim == 1 || (table->ndim > 1 && table->ndim == shape->ndim);
  for (int dim = 0; fits && dim < table->ndim - 1; dim++) fits = table->size[dim] == shape->size[dim];
  LK_REQUIRE(
      fits,
      "a sequence of shape %s must be a vector, or match the values' shape %s in all but the last dimension",
      LK_SHAPE_TEXT(table), LK_SHAPE_TEXT(shape));
  lk_dtype dtype = lk_operands_dtype((lk_operand[]){LK_TENSOR(sorted), LK_TENSOR(values)}, 2);
  LK_AUTO lk_tensor *rows = NULL;
  LK_AUTO lk_tensor *sought = NULL;
  LK_AUTO lk_tensor *places = NULL;
  LK_TRY(comparable(sorted, dtype, &rows));
  LK_TRY(comparable(values, dtype, &sought));
  LK_TRY(lk_tensor_new(shape, LK_INT64, values->storage->device, &places));
  if (values->numel > 0) {
    int64_t row_count = lk_shape_product(table, 0, table->ndim - 1);
    lk_search_arguments arguments = {.rows = row_count,
                                     .columns = table->size[table->ndim - 1],
                                     .count = values->numel / row_count,
                                     .after_equals = after_equals,
                                     .sorted = lk_tensor_data(rows),
                                     .values = lk_tensor_data(sought),
                                     .places = lk_tensor_data(places)};
    LK_TRY(lk_kernel_run(&search_kernel, places->storage->device, rows->dtype, &arguments));
  }
  return lk_tensor_move(&places, out);
}

/* Makes a scalar of a number, in the dtype in which it would be compared with `other`. */
static lk_status as_tensor(lk_operand operand, lk_tensor *other, lk_tensor **out) {
  if (operand.tensor) return lk_tensor_share(operand.tensor, out);
  lk_dtype dtype = lk_operands_dtype((lk_operand[]){LK_TENSOR(other), operand}, 2);
  return lk_full(&(lk_shape){0}, operand.number, lk_dtype_is_floating(dtype) ? dtype : LK_INT64,
                 other->storage->device, out);
}

static lk_status call_search(lk_tensor *sorted, lk_operand values, bool after_equals, bool narrow,
                             lk_results *out) {
  LK_TRY(as_tensor(values, sorted, &out->tensor));
  LK_TRY(lk_searchsorted(sorted, out->tensor, after_equals, &out->tensor));
  return lk_tensor_cast(&out->tensor, narrow ? LK_INT32 : LK_INT64);
}

LK_OP(searchsorted,
      "tensor sorted_sequence, operand values, *, bool out_int32 = false, bool right = false, string? side, "
      "tensor? sorter -> tensor",
      "For each value, how many elements of its sorted row are less than it or, with right, at most equal to "
      "it.") {
  bool right = in[4].given ? strcmp(in[4].string, "right") == 0 : in[3].flag;
  LK_REQUIRE(!in[4].given || right || strcmp(in[4].string, "left") == 0,
             "side must be \"left\" or \"right\", got \"%s\"", in[4].string);
  LK_REQUIRE(right || !in[3].flag, "side is \"left\", but right is true");
  LK_NO_GRAD();
  LK_AUTO lk_tensor *sorted = lk_tensor_retain(in[0].tensor);
  if (in[5].given) {
    LK_REQUIRE(lk_shape_equal(&in[5].tensor->layout.shape, &sorted->layout.shape),
               "sorter has shape %s, but the sequence has shape %s",
               LK_SHAPE_TEXT(&in[5].tensor->layout.shape), LK_SHAPE_TEXT(&sorted->layout.shape));
    LK_TRY(lk_gather(sorted, -1, in[5].tensor, &sorted));
  }
  return call_search(sorted, in[1].operand, right, in[2].flag, out);
}

LK_OP(bucketize, "operand x, tensor boundaries, *, bool out_int32 = false, bool right = false -> tensor",
      "searchsorted(boundaries, x), for a vector of boundaries.") {
  LK_REQUIRE(lk_tensor_ndim(in[1].tensor) == 1, "the boundaries must be a vector, got shape %s",
             LK_SHAPE_TEXT(&in[1].tensor->layout.shape));
  return call_search(in[1].tensor, in[0].operand, in[3].flag, in[2].flag, out);
}

/* A NaN would mislead the search, so it is searched for as infinity. It still equals nothing. */
static lk_status find_among(lk_tensor *values, lk_tensor *candidates, lk_tensor **out) {
  LK_AUTO lk_tensor *sorted = NULL;
  LK_AUTO lk_tensor *keys = NULL;
  LK_AUTO lk_tensor *places = NULL;
  LK_TRY(lk_flatten(candidates, 0, -1, &sorted));
  LK_TRY(lk_sort(sorted, 0, false, NULL, &sorted, &places));
  lk_tensor_share(sorted, &keys);
  if (lk_dtype_is_floating(sorted->dtype)) {
    LK_TRY(LK_APPLY(isnan, &keys, LK_TENSOR(sorted)));
    LK_TRY(lk_masked_fill(sorted, keys, LK_REAL(INFINITY), &keys));
  }
  LK_TRY(lk_searchsorted(keys, values, false, &places));
  LK_TRY(LK_APPLY(clamp_max, &places, LK_TENSOR(places), LK_INTEGER(sorted->numel - 1)));
  LK_TRY(lk_index(sorted, 0, places, &keys));
  return LK_APPLY(eq, out, LK_TENSOR(keys), LK_TENSOR(values));
}

LK_OP(isin,
      "operand elements, operand test_elements, *, bool assume_unique = false, bool invert = false -> tensor",
      "Where an element is among the test elements or, with invert, where it is not.") {
  LK_REQUIRE(in[0].tensor || in[1].tensor, "expected at least one tensor, got two numbers");
  LK_NO_GRAD();
  LK_AUTO lk_tensor *values = NULL;
  LK_AUTO lk_tensor *candidates = NULL;
  LK_TRY(as_tensor(in[0].operand, in[1].tensor, &values));
  LK_TRY(as_tensor(in[1].operand, values, &candidates));
  if (candidates->numel == 0)
    return lk_full(&values->layout.shape, lk_scalar_bool(in[3].flag), LK_BOOL, values->storage->device,
                   &out->tensor);
  if (lk_tensor_ndim(candidates) == 0)
    LK_TRY(LK_APPLY(eq, &out->tensor, LK_TENSOR(values), LK_TENSOR(candidates)));
  else
    LK_TRY(find_among(values, candidates, &out->tensor));
  return in[3].flag ? LK_APPLY(logical_not, &out->tensor, LK_TENSOR(out->tensor)) : LK_OK;
}
