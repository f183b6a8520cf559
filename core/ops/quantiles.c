/* These ops pick values by their rank in sorted order, where any NaNs come last. */
#include "autograd/autograd.h"
#include "ops/compose.h"
#include "ops/copy.h"
#include "ops/create.h"
#include "ops/dimensions.h"
#include "ops/elementwise.h"
#include "ops/index.h"
#include "ops/reduce.h"
#include "ops/sort.h"
#include "ops/view.h"
#include "tensor/layout.h"

#include <math.h>
#include <string.h>

static const lk_dims last_dim = {1, {-1}};

/* A ranking holds x as rows, with the reduced dimension last. */
typedef struct ranking {
  lk_tensor *rows, *order;
  lk_tensor *numbers; /* for each row, how many of its elements are not NaN */
  int64_t length;
  lk_shape result; /* with one value for each row */
} ranking;

static void release_ranking(ranking *ranked) {
  lk_tensor_release(ranked->rows);
  lk_tensor_release(ranked->order);
  lk_tensor_release(ranked->numbers);
}

#define AUTO_RANKING __attribute__((cleanup(release_ranking)))

static lk_status rank(lk_tensor *x, const lk_value *dim, bool keepdim, ranking *out) {
  const lk_shape *shape = &x->layout.shape;
  lk_dims along = {1, {dim->index}};
  unsigned reduced = 0;
  LK_TRY(lk_dims_resolve(dim->given ? &along : NULL, shape, &reduced));
  out->result = *shape;
  for (int d = shape->ndim - 1; d >= 0; d--) {
    if (!(reduced >> d & 1U)) continue;
    out->result.size[d] = 1;
    if (!keepdim) lk_shape_remove(&out->result, d);
  }
  LK_TRY(dim->given && shape->ndim > 0 ? lk_movedim(x, &along, &last_dim, &out->rows)
                                       : lk_flatten(x, 0, -1, &out->rows));
  out->length = lk_tensor_size(out->rows, lk_tensor_ndim(out->rows) - 1);
  LK_REQUIRE(out->length > 0, "there is nothing to choose from: the reduced dimensions of shape %s are empty",
             LK_SHAPE_TEXT(shape));
  LK_TRY(lk_argsort(out->rows, -1, false, NULL, &out->order));
  LK_TRY(LK_APPLY(eq, &out->numbers, LK_TENSOR(out->rows), LK_TENSOR(out->rows)));
  return lk_sum(out->numbers, &last_dim, true, &out->numbers);
}

/* Gives the greatest rank among each row's numbers, or 0 if it has none. */
static lk_status last_rank(const ranking *ranked, lk_tensor **out) {
  LK_TRY(LK_APPLY(sub, out, LK_TENSOR(ranked->numbers), LK_INTEGER(1)));
  return LK_APPLY(clamp_min, out, LK_TENSOR(*out), LK_INTEGER(0));
}

/* Replaces the ranks of each row that holds a NaN with `nan_rank`, which must be that of a NaN. */
static lk_status let_nan_win(const ranking *ranked, lk_operand nan_rank, lk_tensor **ranks) {
  LK_AUTO lk_tensor *has_nan = NULL;
  LK_TRY(LK_APPLY(lt, &has_nan, LK_TENSOR(ranked->numbers), LK_INTEGER(ranked->length)));
  return LK_APPLY(where, ranks, LK_TENSOR(has_nan), nan_rank, LK_TENSOR(*ranks));
}

/* Gives the same value, but with its gradient shared among all the elements that equal it. */
static lk_status share_among_ties(lk_tensor *x, lk_tensor **median) {
  LK_AUTO lk_tensor *ties = NULL;
  LK_AUTO lk_tensor *is_nan = NULL;
  LK_AUTO lk_tensor *shared = NULL;
  LK_TRY(LK_APPLY(eq, &ties, LK_TENSOR(x), LK_TENSOR(*median)));
  LK_TRY(LK_APPLY(isnan, &is_nan, LK_TENSOR(*median)));
  LK_TRY(LK_APPLY(where, &shared, LK_TENSOR(ties), LK_TENSOR(x), LK_REAL(-INFINITY)));
  LK_TRY(lk_extreme_value(LK_MAXIMUM, shared, NULL, false, &shared));
  return LK_APPLY(where, median, LK_TENSOR(is_nan), LK_TENSOR(*median), LK_TENSOR(shared));
}

static lk_status median(bool skips_nan, const lk_value *in, lk_results *out) {
  lk_tensor *x = in[0].tensor;
  if (x->numel == 0 && !in[1].given && !in[2].flag && lk_dtype_is_floating(x->dtype))
    return lk_mean(x, NULL, false, &out->tensor); /* Both are NaN. */
  AUTO_RANKING ranking ranked = {0};
  LK_AUTO lk_tensor *ranks = NULL;
  LK_AUTO lk_tensor *positions = NULL;
  LK_TRY(rank(x, &in[1], in[2].flag, &ranked));
  LK_TRY(last_rank(&ranked, &ranks));
  LK_TRY(LK_APPLY(floor_divide, &ranks, LK_TENSOR(ranks), LK_INTEGER(2)));
  if (!skips_nan) LK_TRY(let_nan_win(&ranked, LK_TENSOR(ranked.numbers), &ranks));
  LK_TRY(lk_gather(ranked.order, -1, ranks, &positions));
  LK_TRY(lk_gather(ranked.rows, -1, positions, &out->tensor));
  LK_TRY(lk_reshape(out->tensor, &ranked.result, &out->tensor));
  if (in[1].given) return lk_reshape(positions, &ranked.result, &out->second);
  return lk_tensor_requires_grad(out->tensor) ? share_among_ties(x, &out->tensor) : LK_OK;
}

#define MEDIAN "tensor x, index? dim, bool keepdim = false -> tensor, tensor?"

LK_OP(median, MEDIAN, "The middle value, or the lower of two. Along dim, also the indices.") {
  return median(false, in, out);
}

LK_OP(nanmedian, MEDIAN, "median, leaving out NaN.") { return median(true, in, out); }

static lk_status read_fractions(lk_operand q, lk_dtype dtype, lk_device *device, lk_tensor **out) {
  if (!q.tensor) {
    double fraction = lk_scalar_to_real(q.number);
    LK_REQUIRE(fraction >= 0 && fraction <= 1, "q must be from 0 to 1, got %g", fraction);
    return lk_full(&(lk_shape){0}, q.number, dtype, device, out);
  }
  LK_REQUIRE(lk_tensor_ndim(q.tensor) <= 1, "q must be a scalar or a vector, got shape %s",
             LK_SHAPE_TEXT(&q.tensor->layout.shape));
  LK_TRY(lk_check_range("q", q.tensor, 0, 1));
  return lk_to(q.tensor, dtype, device, out);
}

/* Gives the values at the ranks, which a formula such as floor makes whole. */
static lk_status pick(const ranking *ranked, lk_formula rounding, lk_tensor *ranks, lk_tensor **out) {
  LK_AUTO lk_tensor *positions = NULL;
  LK_TRY(lk_elementwise(rounding, &LK_TENSOR(ranks), &positions));
  LK_TRY(lk_cast(positions, LK_INT64, &positions));
  LK_TRY(lk_gather(ranked->order, -1, positions, &positions));
  return lk_gather(ranked->rows, -1, positions, out);
}

static lk_status interpolate(const ranking *ranked, const char *how, lk_tensor *ranks, lk_tensor **out) {
  if (strcmp(how, "lower") == 0) return pick(ranked, lk_formula_floor, ranks, out);
  if (strcmp(how, "higher") == 0) return pick(ranked, lk_formula_ceil, ranks, out);
  if (strcmp(how, "nearest") == 0) return pick(ranked, lk_formula_round, ranks, out);
  bool is_linear = strcmp(how, "linear") == 0;
  LK_REQUIRE(
      is_linear || strcmp(how, "midpoint") == 0,
      "interpolation must be \"linear\", \"lower\", \"higher\", \"nearest\" or \"midpoint\", got \"%s\"",
      how);
  LK_AUTO lk_tensor *below = NULL;
  LK_AUTO lk_tensor *above = NULL;
  LK_AUTO lk_tensor *weights = NULL;
  LK_TRY(pick(ranked, lk_formula_floor, ranks, &below));
  LK_TRY(pick(ranked, lk_formula_ceil, ranks, &above));
  if (is_linear) LK_TRY(LK_APPLY(remainder, &weights, LK_TENSOR(ranks), LK_INTEGER(1)));
  return LK_APPLY(lerp, out, LK_TENSOR(below), LK_TENSOR(above),
                  is_linear ? LK_TENSOR(weights) : LK_REAL(0.5));
}

static lk_status quantile(bool skips_nan, const lk_value *in, lk_results *out) {
  lk_tensor *x = in[0].tensor, **y = &out->tensor;
  AUTO_RANKING ranking ranked = {0};
  LK_AUTO lk_tensor *fractions = NULL;
  LK_AUTO lk_tensor *ranks = NULL;
  LK_TRY(lk_tensor_check_floating(x));
  LK_TRY(rank(x, &in[2], in[3].flag, &ranked));
  /* Ranks round as PyTorch's do, in the dtype of x, unless float32 cannot hold them all. */
  lk_dtype dtype = ranked.length > 1 << 24 ? LK_FLOAT64 : lk_dtype_widened(x->dtype);
  LK_TRY(read_fractions(in[1].operand, dtype, x->storage->device, &fractions));
  LK_TRY(last_rank(&ranked, &ranks));
  LK_TRY(LK_APPLY(mul, &ranks, LK_TENSOR(ranks), LK_TENSOR(fractions)));
  if (!skips_nan) LK_TRY(let_nan_win(&ranked, LK_INTEGER(ranked.length - 1), &ranks));
  LK_TRY(interpolate(&ranked, in[4].string, ranks, y));
  LK_TRY(lk_cast(*y, x->dtype, y));
  if (lk_tensor_ndim(fractions) == 1) {
    LK_TRY(lk_movedim(*y, &last_dim, &(lk_dims){1, {0}}, y));
    LK_TRY(lk_shape_insert(&ranked.result, 0, fractions->numel));
  }
  return lk_reshape(*y, &ranked.result, y);
}

#define QUANTILE \
  "tensor x, operand q, index? dim, bool keepdim = false, *, string interpolation = linear -> tensor"

LK_OP(quantile, QUANTILE,
      "The value below which the fraction q lies. A vector of fractions adds a first dimension.") {
  return quantile(false, in, out);
}

LK_OP(nanquantile, QUANTILE, "quantile, leaving out NaN.") { return quantile(true, in, out); }
