/* Scatters that reduce the elements which meet. They are made of other ops. A product or an extreme sorts the
 * index, so that the elements for one place are neighbours, and then scans them. */
#include "autograd/graph.h"
#include "ops/arithmetic.h"
#include "ops/compose.h"
#include "ops/copy.h"
#include "ops/index.h"
#include "ops/running.h"
#include "ops/scan.h"
#include "ops/slice.h"
#include "ops/sort.h"
#include "ops/view.h"
#include "tensor/copy.h"
#include "tensor/layout.h"

#include <string.h>

typedef enum reduction { SUM, MEAN, PROD, AMAX, AMIN } reduction;

/* All of these are borrowed. `source` has the shape of `index`. */
typedef struct scattering {
  lk_tensor *x, *index, *source;
  int dim;
  lk_tensor *arrivals;   /* how many elements go to each place of x */
  lk_tensor *takes_part; /* where the element of x is among those reduced */
} scattering;

/* Gives the sums of the values that go to each place, and of x's own where `own` holds. */
static lk_status add_up(const scattering *call, lk_tensor *own, lk_tensor *values, lk_tensor **out) {
  LK_AUTO lk_tensor *start = NULL;
  LK_TRY(lk_where(own, LK_TENSOR(call->x), LK_NUMBER(lk_scalar_bool(false)), &start));
  return lk_scatter_add(start, call->dim, call->index, LK_TENSOR(values), out);
}

static lk_status mean(const scattering *call, lk_tensor **out) {
  LK_AUTO lk_tensor *counts = NULL;
  LK_TRY(add_up(call, call->takes_part, call->source, out));
  LK_TRY(LK_APPLY(add, &counts, LK_TENSOR(call->arrivals), LK_TENSOR(call->takes_part)));
  return lk_elementwise(lk_dtype_is_floating(call->x->dtype) ? lk_formula_div : lk_formula_floor_divide,
                        (lk_operand[]){LK_TENSOR(*out), LK_TENSOR(counts)}, out);
}

/* Gives, at each place that has arrivals, their reduction. The other places get any element. */
static lk_status reduce_arrivals(lk_formula formula, const scattering *call, lk_tensor **out) {
  LK_AUTO lk_tensor *keys = NULL;
  LK_AUTO lk_tensor *order = NULL;
  LK_AUTO lk_tensor *runs = NULL;
  LK_AUTO lk_tensor *ends = NULL;
  LK_TRY(lk_sort(call->index, call->dim, false, NULL, &keys, &order));
  LK_TRY(lk_gather(call->source, call->dim, order, &runs));
  LK_TRY(lk_running(formula, runs, call->dim, keys, &runs));
  LK_TRY(lk_cumsum(call->arrivals, call->dim, &ends));
  LK_TRY(LK_APPLY(sub, &ends, LK_TENSOR(ends), LK_INTEGER(1)));
  LK_TRY(LK_APPLY(maximum, &ends, LK_TENSOR(ends), LK_INTEGER(0)));
  return lk_gather(runs, call->dim, ends, out);
}

static lk_status combine(lk_formula formula, const scattering *call, lk_tensor **out) {
  LK_AUTO lk_tensor *others = NULL;
  LK_AUTO lk_tensor *is_reached = NULL;
  LK_AUTO lk_tensor *y = NULL;
  LK_TRY(reduce_arrivals(formula, call, &others));
  LK_TRY(lk_elementwise(formula, (lk_operand[]){LK_TENSOR(call->x), LK_TENSOR(others)}, &y));
  LK_TRY(lk_where(call->takes_part, LK_TENSOR(y), LK_TENSOR(others), &y));
  LK_TRY(LK_APPLY(ne, &is_reached, LK_TENSOR(call->arrivals), LK_INTEGER(0)));
  return lk_where(is_reached, LK_TENSOR(y), LK_TENSOR(call->x), out);
}

static lk_status count_arrivals(const lk_tensor *x, int dim, lk_tensor *index, lk_tensor *which,
                                lk_tensor **out) {
  LK_AUTO lk_tensor *ones = NULL;
  LK_AUTO lk_tensor *zeros = NULL;
  if (which) LK_TRY(lk_cast(which, LK_INT64, &ones));
  LK_TRY(lk_tensor_zeros(&x->layout.shape, LK_INT64, x->storage->device, &zeros));
  return lk_scatter_add(zeros, dim, index, which ? LK_TENSOR(ones) : LK_INTEGER(1), out);
}

/* Ties share the gradient equally, so it is that of the winners' mean. The values of that mean are then
 * replaced, since they may have been rounded. */
static lk_status extreme(lk_formula formula, const scattering *call, lk_tensor **out) {
  LK_AUTO lk_tensor *best = NULL;
  {
    LK_NO_GRAD();
    LK_TRY(combine(formula, call, &best));
  }
  if (!lk_graph_needed((lk_tensor *[]){call->x, call->source}, 2)) return lk_tensor_move(&best, out);
  LK_AUTO lk_tensor *wins = NULL;
  LK_AUTO lk_tensor *own_wins = NULL;
  LK_AUTO lk_tensor *winners = NULL;
  LK_AUTO lk_tensor *counts = NULL;
  LK_TRY(lk_gather(best, call->dim, call->index, &wins));
  LK_TRY(LK_APPLY(eq, &wins, LK_TENSOR(wins), LK_TENSOR(call->source)));
  LK_TRY(LK_APPLY(eq, &own_wins, LK_TENSOR(best), LK_TENSOR(call->x)));
  LK_TRY(LK_APPLY(logical_and, &own_wins, LK_TENSOR(own_wins), LK_TENSOR(call->takes_part)));
  LK_TRY(lk_where(wins, LK_TENSOR(call->source), LK_INTEGER(0), &winners));
  LK_TRY(count_arrivals(call->x, call->dim, call->index, wins, &counts));
  LK_TRY(mean(&(scattering){call->x, call->index, winners, call->dim, counts, own_wins}, out));
  return lk_tensor_copy(*out, best);
}

static lk_status reduce(reduction how, const scattering *call, lk_tensor **out) {
  if (how == SUM) return add_up(call, call->takes_part, call->source, out);
  if (how == MEAN) return mean(call, out);
  if (how == PROD) return combine(lk_formula_mul, call, out);
  return extreme(how == AMAX ? lk_formula_maximum : lk_formula_minimum, call, out);
}

static lk_status parse_reduction(const char *name, reduction *out) {
  static const char *const names[] = {
      [SUM] = "sum", [MEAN] = "mean", [PROD] = "prod", [AMAX] = "amax", [AMIN] = "amin"};
  for (*out = SUM; *out <= AMIN; ++*out) {
    if (strcmp(name, names[*out]) == 0) return LK_OK;
  }
  return LK_FAIL(LK_ERROR_ARGUMENT,
                 "reduce must be \"sum\", \"mean\", \"prod\", \"amax\" or \"amin\", got \"%s\"", name);
}

/* Cuts x down to the shape of the index, but for the dimension `kept`. */
static lk_status part_under(lk_tensor *x, const lk_tensor *index, int kept, lk_tensor **out) {
  lk_tensor_share(x, out);
  for (int dim = 0; dim < lk_tensor_ndim(x); dim++) {
    if (dim != kept && lk_tensor_size(x, dim) > lk_tensor_size(index, dim))
      LK_TRY(lk_slice(*out, dim, 0, lk_tensor_size(index, dim), 1, out));
  }
  return LK_OK;
}

static lk_status check_source(const lk_tensor *x, const lk_tensor *index, const lk_tensor *source) {
  LK_TRY(lk_tensor_check_same_device(x, source));
  LK_REQUIRE(source->dtype == x->dtype, "src is %s, but x is %s", lk_dtype_name(source->dtype),
             lk_dtype_name(x->dtype));
  bool covers = lk_tensor_ndim(source) == lk_tensor_ndim(index);
  for (int dim = 0; covers && dim < lk_tensor_ndim(index); dim++)
    covers = lk_tensor_size(source, dim) >= lk_tensor_size(index, dim);
  LK_REQUIRE(covers, "src has shape %s, which does not cover an index of shape %s",
             LK_SHAPE_TEXT(&source->layout.shape), LK_SHAPE_TEXT(&index->layout.shape));
  return LK_OK;
}

/* `in` holds the arguments of either op, and `index` stands for its own. */
static lk_status scatter_reduce(const lk_value *in, lk_tensor *index, lk_tensor **out) {
  lk_tensor *x = in[0].tensor;
  int dim = 0;
  reduction how = SUM;
  LK_AUTO lk_tensor *arrivals = NULL;
  LK_TRY(parse_reduction(in[4].string, &how));
  LK_REQUIRE(how != MEAN || x->dtype != LK_BOOL, "bool values have no mean; convert them with :to");
  LK_TRY(lk_shape_dim(&x->layout.shape, in[1].index, &dim));
  LK_TRY(count_arrivals(x, dim, index, NULL, &arrivals));
  LK_TRY(check_source(x, index, in[3].tensor));
  if (index->numel == 0) return lk_scatter_add(x, dim, index, in[3].operand, out);

  LK_AUTO lk_tensor *own = NULL;
  LK_AUTO lk_tensor *source = NULL;
  LK_AUTO lk_tensor *takes_part = NULL;
  LK_AUTO lk_tensor *y = NULL;
  lk_dtype wide = lk_dtype_is_floating(x->dtype) ? lk_dtype_widened(x->dtype) : x->dtype;
  LK_TRY(part_under(x, index, dim, &own));
  LK_TRY(lk_cast(own, wide, &own));
  LK_TRY(part_under(in[3].tensor, index, -1, &source));
  LK_TRY(lk_cast(source, wide, &source));
  LK_TRY(part_under(arrivals, index, dim, &arrivals));
  LK_TRY(lk_elementwise(in[5].flag ? lk_formula_ge : lk_formula_eq,
                        (lk_operand[]){LK_TENSOR(arrivals), LK_INTEGER(0)}, &takes_part));
  LK_TRY(reduce(how, &(scattering){own, index, source, dim, arrivals, takes_part}, &y));
  if (y->numel == x->numel) return lk_cast(y, x->dtype, out);
  LK_TRY(lk_clone(x, out));
  LK_TRY(part_under(*out, index, dim, &own));
  return lk_assign(own, LK_TENSOR(y));
}

static lk_status spread_index(const lk_value *in, lk_tensor **out) {
  lk_tensor *x = in[0].tensor, *index = in[2].tensor, *source = in[3].tensor;
  int dim = 0;
  LK_TRY(lk_shape_dim(&x->layout.shape, in[1].index, &dim));
  lk_shape expected = x->layout.shape, line = expected;
  for (int d = 0; d < line.ndim; d++) line.size[d] = d == dim ? index->numel : 1;
  expected.size[dim] = index->numel;
  LK_REQUIRE(lk_tensor_ndim(index) <= 1, "the index must be a vector, got shape %s",
             LK_SHAPE_TEXT(&index->layout.shape));
  LK_REQUIRE(lk_shape_equal(&source->layout.shape, &expected),
             "%lld indices into shape %s need a source of shape %s, got %s", (long long)index->numel,
             LK_SHAPE_TEXT(&x->layout.shape), LK_SHAPE_TEXT(&expected), LK_SHAPE_TEXT(&source->layout.shape));
  LK_TRY(lk_reshape(index, &line, out));
  return lk_expand(*out, &expected, out);
}

/* Backward may need the old values of x, so the op reads a copy. */
static lk_status call_in_place(const lk_op *op, const lk_value *in, lk_results *out) {
  LK_AUTO lk_tensor *before = NULL;
  LK_TRY(lk_clone(in[0].tensor, &before));
  LK_TRY(op->call((lk_value[]){{.given = true, .tensor = before}, in[1], in[2], in[3], in[4], in[5]}, out));
  LK_TRY(lk_assign(in[0].tensor, LK_TENSOR(out->tensor)));
  return lk_tensor_share(in[0].tensor, &out->tensor);
}

#define REDUCING(source)                                                                                 \
  "tensor x, index dim, tensor index, tensor " source ", string reduce, *, bool include_self = true -> " \
  "tensor"
#define SCATTER_HELP \
  "scatter, where the elements that meet give their \"sum\", \"mean\", \"prod\", \"amax\" or \"amin\"."
#define INDEX_HELP "scatter_reduce of whole slices along dim, for a vector of indices."

LK_OP(scatter_reduce, REDUCING("src"), SCATTER_HELP) {
  return scatter_reduce(in, in[2].tensor, &out->tensor);
}

LK_OP(scatter_reduce_, REDUCING("src"), SCATTER_HELP) { return call_in_place(&op_scatter_reduce, in, out); }

LK_OP(index_reduce, REDUCING("source"), INDEX_HELP) {
  LK_AUTO lk_tensor *index = NULL;
  LK_TRY(spread_index(in, &index));
  return scatter_reduce(in, index, &out->tensor);
}

LK_OP(index_reduce_, REDUCING("source"), INDEX_HELP) { return call_in_place(&op_index_reduce, in, out); }
