#include "ops/running.h"

#include "autograd/autograd.h"
#include "ops/arithmetic.h"
#include "ops/compose.h"
#include "ops/index.h"
#include "ops/join.h"
#include "ops/slice.h"
#include "tensor/layout.h"

#include <math.h>

/* Applies a formula to each element and the one `distance` after it. */
static lk_status pair_up(lk_formula formula, lk_tensor *x, int dim, int64_t distance, lk_tensor **out) {
  int64_t length = lk_tensor_size(x, dim) - distance;
  LK_AUTO lk_tensor *earlier = NULL;
  LK_AUTO lk_tensor *later = NULL;
  LK_TRY(lk_slice(x, dim, 0, length, 1, &earlier));
  LK_TRY(lk_slice(x, dim, distance, length, 1, &later));
  return lk_elementwise(formula, (lk_operand[]){LK_TENSOR(earlier), LK_TENSOR(later)}, out);
}

static lk_status step(lk_formula formula, lk_tensor **x, int dim, int64_t distance, lk_tensor *keys) {
  LK_AUTO lk_tensor *finished = NULL;
  LK_AUTO lk_tensor *combined = NULL;
  LK_TRY(lk_slice(*x, dim, 0, distance, 1, &finished));
  LK_TRY(pair_up(formula, *x, dim, distance, &combined));
  if (keys) {
    LK_AUTO lk_tensor *same = NULL;
    LK_AUTO lk_tensor *unchanged = NULL;
    LK_TRY(pair_up(lk_formula_eq, keys, dim, distance, &same));
    LK_TRY(lk_slice(*x, dim, distance, lk_tensor_size(combined, dim), 1, &unchanged));
    LK_TRY(lk_where(same, LK_TENSOR(combined), LK_TENSOR(unchanged), &combined));
  }
  return lk_cat(&(lk_tensor_list){(lk_tensor *[]){finished, combined}, 2}, dim, x);
}

lk_status lk_running(lk_formula formula, lk_tensor *x, int dim, lk_tensor *keys, lk_tensor **out) {
  LK_AUTO lk_tensor *y = lk_tensor_retain(x);
  for (int64_t distance = 1; x->numel > 1 && distance < lk_tensor_size(x, dim); distance *= 2)
    LK_TRY(step(formula, &y, dim, distance, keys));
  return lk_tensor_move(&y, out);
}

/* Each element that equals the running extreme is a record, and the latest record gives the position. */
static lk_status record_positions(lk_formula formula, lk_tensor *x, int dim, lk_tensor **out) {
  LK_NO_GRAD();
  LK_AUTO lk_tensor *is_record = NULL;
  LK_AUTO lk_tensor *is_nan = NULL;
  LK_AUTO lk_tensor *positions = NULL;
  LK_TRY(lk_running(formula, x, dim, NULL, &is_record));
  LK_TRY(LK_APPLY(eq, &is_record, LK_TENSOR(x), LK_TENSOR(is_record)));
  LK_TRY(LK_APPLY(isnan, &is_nan, LK_TENSOR(x)));
  LK_TRY(LK_APPLY(logical_or, &is_record, LK_TENSOR(is_record), LK_TENSOR(is_nan)));
  LK_TRY(lk_count_up(x->numel > 1 ? lk_tensor_size(x, dim) : x->numel, x, &positions));
  lk_layout along = {.shape = x->layout.shape};
  along.stride[dim] = 1;
  LK_TRY(lk_tensor_alias(positions, along, &positions));
  LK_TRY(lk_where(is_record, LK_TENSOR(positions), LK_INTEGER(0), &positions));
  return lk_running(lk_formula_maximum, positions, dim, NULL, out);
}

static lk_status call_running_extreme(lk_formula formula, const lk_value *in, lk_results *out) {
  int dim = 0;
  LK_TRY(lk_shape_dim(&in[0].tensor->layout.shape, in[1].index, &dim));
  LK_TRY(record_positions(formula, in[0].tensor, dim, &out->second));
  return lk_gather(in[0].tensor, dim, out->second, &out->tensor);
}

LK_OP(cummax, "tensor x, index dim -> tensor, tensor",
      "The greatest value so far along dim, and the last index, from 0, that held it.") {
  return call_running_extreme(lk_formula_maximum, in, out);
}

LK_OP(cummin, "tensor x, index dim -> tensor, tensor",
      "The least value so far along dim, and the last index, from 0, that held it.") {
  return call_running_extreme(lk_formula_minimum, in, out);
}

LK_OP(logcumsumexp, "tensor x, index dim -> tensor", "logsumexp of the elements so far along dim.") {
  lk_tensor *x = in[0].tensor;
  int dim = 0;
  LK_AUTO lk_tensor *y = NULL;
  LK_AUTO lk_tensor *is_masked = NULL;
  LK_TRY(lk_tensor_check_floating(x));
  LK_TRY(lk_shape_dim(&x->layout.shape, in[1].index, &dim));
  /* The gradients come from differences of the partial results, which float32 would round too coarsely. */
  LK_TRY(lk_cast(x, LK_FLOAT64, &y));
  /* Two elements of -inf would give each other a gradient of NaN, where it should be 0. */
  LK_TRY(LK_APPLY(eq, &is_masked, LK_TENSOR(y), LK_REAL(-INFINITY)));
  LK_TRY(lk_where(is_masked, LK_REAL(-INFINITY), LK_TENSOR(y), &y));
  LK_TRY(lk_running(lk_formula_logaddexp, y, dim, NULL, &y));
  return lk_cast(y, x->dtype, &out->tensor);
}
