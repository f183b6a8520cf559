#include "ops/reduce.h"

#include "autograd/tally.h"
#include "kernels/index.h"
#include "ops/copy.h"
#include "ops/differentiable.h"
#include "ops/index.h"
#include "ops/view.h"
#include "tensor/copy.h"
#include "tensor/reduce.h"

static lk_kernel prod_kernel = {.name = "prod"};
static lk_kernel extreme_kernels[] = {[LK_MAXIMUM] = {.name = "max"}, [LK_MINIMUM] = {.name = "min"}};

typedef struct reduction {
  lk_shape input, kept, result; /* `kept` has the reduced dimensions at size 1 */
  lk_dim_set dims;
  int64_t size; /* elements behind each result */
  double divisor;
  bool nan_wins;
} reduction;

typedef struct sum_state {
  reduction plan; /* first, as in every reduction's state */
  lk_tally tally;
} sum_state;

static lk_status describe(const lk_tensor *x, const lk_dims *dims, bool keepdim, reduction *out) {
  const lk_shape *shape = &x->layout.shape;
  *out = (reduction){.input = *shape, .kept = *shape, .result = *shape, .size = 1, .divisor = 1};
  LK_REQUIRE(!dims || dims->count > 0, "the list of dimensions is empty");
  LK_TRY(lk_dims_resolve(dims, shape, &out->dims));
  for (int dim = shape->ndim - 1; dim >= 0; dim--) {
    if (!(out->dims >> dim & 1U)) continue;
    out->size *= shape->size[dim];
    out->kept.size[dim] = out->result.size[dim] = 1;
    if (!keepdim) lk_shape_remove(&out->result, dim);
  }
  return LK_OK;
}

/* Gives a kernel's fresh result its final shape and dtype, and a node that saves the two tensors. */
static lk_status finish(const lk_node_type *type, const reduction *plan, lk_tensor *x, lk_dtype dtype,
                        lk_tensor *saved[2], lk_tensor **y) {
  LK_TRY(lk_tensor_cast(y, dtype));
  LK_TRY(lk_tensor_reshaped(*y, &plan->result, y));
  lk_node *node = NULL;
  LK_TRY(lk_node_record(type, &x, 1, *y, &node));
  if (!node) return LK_OK;
  *(reduction *)node->state = *plan;
  LK_TRY(lk_node_save(node, 0, saved[0]));
  return lk_node_save(node, 1, saved[1]);
}

/* A gradient has a history only under create_graph, where the reshaping must be recorded. */
static lk_status kept_gradient(const lk_node *node, lk_tensor *grad, lk_tensor **out) {
  const lk_shape *kept = &((const reduction *)node->state)->kept;
  return grad->history.node ? lk_reshape(grad, kept, out) : lk_tensor_reshaped(grad, kept, out);
}

static lk_dtype accumulated_dtype(const lk_tensor *x) {
  return lk_dtype_is_floating(x->dtype) ? x->dtype : LK_INT64;
}

static lk_status sum_backward(lk_node *node, lk_tensor *const *grad, lk_tensor **into) {
  const reduction *plan = node->state;
  LK_AUTO lk_tensor *share = NULL;
  LK_TRY(kept_gradient(node, grad[0], &share));
  lk_operand divisor = lk_node_divisor(node) ? LK_TENSOR(lk_node_divisor(node)) : LK_REAL(plan->divisor);
  if (divisor.tensor || plan->divisor != 1) LK_TRY(LK_APPLY(div, &share, LK_TENSOR(share), divisor));
  LK_TRY(lk_tensor_cast(&share, grad[0]->dtype));
  return lk_tensor_alias(share, lk_layout_expand(&share->layout, &plan->input), &into[0]);
}

static lk_status sum_differentiable(lk_node *node, lk_tensor *const *grad, lk_tensor **into) {
  const reduction *plan = node->state;
  LK_TRY(kept_gradient(node, grad[0], &into[0]));
  LK_TRY(lk_expand(into[0], &plan->input, &into[0]));
  return plan->divisor == 1 ? LK_OK : LK_APPLY(div, &into[0], LK_TENSOR(into[0]), LK_REAL(plan->divisor));
}

/* Only what reduces the first dimension can be a sum or a mean over a batch. */
static void add_tally(lk_tensor *y, bool averages) {
  lk_node *node = lk_tensor_node(y);
  sum_state *state = node ? node->state : NULL;
  if (!state || state->plan.input.ndim == 0 || !(state->plan.dims & 1U) || (y->numel != 1 && !averages))
    return;
  lk_tally_kind kind = y->numel != 1 ? LK_TALLY_COLUMNS : averages ? LK_TALLY_MEAN : LK_TALLY_SUM;
  int64_t count = kind == LK_TALLY_COLUMNS ? state->plan.input.size[0] : state->plan.size;
  lk_node_set_tally(node, &state->tally, kind, (double)count, NULL);
}

static lk_status sum(lk_tensor *x, const lk_dims *dims, bool keepdim, bool averages, lk_tensor **out) {
  static const lk_node_type sum_type = {"sum", sizeof(sum_state), .backward = sum_backward,
                                        .differentiable_backward = sum_differentiable, .is_linear = true};
  static const lk_node_type mean_type = {"mean", sizeof(sum_state), .backward = sum_backward,
                                         .differentiable_backward = sum_differentiable, .is_linear = true};
  reduction plan;
  LK_TRY(describe(x, dims, keepdim, &plan));
  if (averages) plan.divisor = (double)plan.size;
  LK_AUTO lk_tensor *y = NULL;
  LK_TRY(lk_tensor_sum(x, plan.dims, plan.divisor, &y));
  LK_TRY(finish(averages ? &mean_type : &sum_type, &plan, x, accumulated_dtype(x), (lk_tensor *[2]){0}, &y));
  add_tally(y, averages);
  return lk_tensor_move(&y, out);
}

lk_status lk_sum(lk_tensor *x, const lk_dims *dims, bool keepdim, lk_tensor **out) {
  return sum(x, dims, keepdim, false, out);
}

lk_status lk_mean(lk_tensor *x, const lk_dims *dims, bool keepdim, lk_tensor **out) {
  LK_TRY(lk_tensor_check_floating(x));
  return sum(x, dims, keepdim, true, out);
}

/* An element's gradient is the product of the others: that of the non-zero ones, unless another is zero. */
static lk_status prod_backward(lk_node *node, lk_tensor *const *grad, lk_tensor **into) {
  lk_dim_set dims = ((const reduction *)node->state)->dims;
  lk_tensor *x = node->saved[0];
  LK_AUTO lk_tensor *zero = NULL;
  LK_AUTO lk_tensor *factors = NULL;
  LK_AUTO lk_tensor *others = NULL;
  LK_AUTO lk_tensor *survives = NULL;
  LK_TRY(LK_APPLY(logical_not, &zero, LK_TENSOR(x)));
  LK_TRY(LK_APPLY(where, &factors, LK_TENSOR(zero), LK_INTEGER(1), LK_TENSOR(x)));
  LK_TRY(lk_tensor_reduce(&prod_kernel, factors, dims, 1, &others));
  LK_TRY(LK_APPLY(div, &others, LK_TENSOR(others), LK_TENSOR(factors)));
  LK_TRY(lk_tensor_sum(zero, dims, 1, &survives));
  LK_TRY(LK_APPLY(eq, &survives, LK_TENSOR(survives), LK_TENSOR(zero)));
  LK_TRY(kept_gradient(node, grad[0], &into[0]));
  LK_TRY(LK_APPLY(mul, &others, LK_TENSOR(others), LK_TENSOR(into[0])));
  return LK_APPLY(where, &into[0], LK_TENSOR(survives), LK_TENSOR(others), LK_INTEGER(0));
}

static lk_status prod_differentiable(lk_node *node, lk_tensor *const *grad, lk_tensor **into) {
  LK_AUTO lk_tensor *others = NULL;
  LK_TRY(lk_node_input(node, 0, node->saved[0], &others));
  LK_TRY(lk_to(others, lk_dtype_widened(others->dtype), others->storage->device, &others));
  LK_TRY(lk_product_of_others(others, ((const reduction *)node->state)->dims, &others));
  LK_TRY(kept_gradient(node, grad[0], &into[0]));
  return LK_APPLY(mul, &into[0], LK_TENSOR(others), LK_TENSOR(into[0]));
}

lk_status lk_prod(lk_tensor *x, const lk_dims *dims, bool keepdim, lk_tensor **out) {
  static const lk_node_type type = {"prod", sizeof(reduction), .backward = prod_backward,
                                    .differentiable_backward = prod_differentiable};
  reduction plan;
  LK_TRY(describe(x, dims, keepdim, &plan));
  LK_AUTO lk_tensor *y = NULL;
  LK_TRY(lk_tensor_reduce(&prod_kernel, x, plan.dims, 1, &y));
  LK_TRY(finish(&type, &plan, x, accumulated_dtype(x), (lk_tensor *[2]){x}, &y));
  return lk_tensor_move(&y, out);
}

static lk_status describe_extreme(const lk_tensor *x, const lk_dims *dims, bool keepdim, reduction *out) {
  LK_TRY(describe(x, dims, keepdim, out));
  LK_REQUIRE(out->size > 0, "there is nothing to choose from: the reduced dimensions of shape %s are empty",
             LK_SHAPE_TEXT(&out->input));
  return LK_OK;
}

/* Where the extreme is NaN, amax and amin have no winner and a gradient of NaN. In max and min the NaNs share
 * it. */
static lk_status shared_extreme_backward(lk_node *node, lk_tensor *const *grad, lk_tensor **into) {
  const reduction *plan = node->state;
  LK_AUTO lk_tensor *winners = NULL;
  LK_AUTO lk_tensor *not_numbers = NULL;
  LK_AUTO lk_tensor *ties = NULL;
  LK_TRY(LK_APPLY(eq, &winners, LK_TENSOR(node->saved[0]), LK_TENSOR(node->saved[1])));
  if (plan->nan_wins) {
    LK_TRY(LK_APPLY(isnan, &not_numbers, LK_TENSOR(node->saved[0])));
    LK_TRY(LK_APPLY(logical_or, &winners, LK_TENSOR(winners), LK_TENSOR(not_numbers)));
  }
  LK_TRY(lk_tensor_sum(winners, plan->dims, 1, &ties));
  LK_TRY(kept_gradient(node, grad[0], &into[0]));
  LK_TRY(LK_APPLY(div, &into[0], LK_TENSOR(into[0]), LK_TENSOR(ties)));
  return LK_APPLY(mul, &into[0], LK_TENSOR(winners), LK_TENSOR(into[0]));
}

static lk_status shared_extreme(lk_extreme which, lk_tensor *x, const lk_dims *dims, bool keepdim,
                                bool nan_wins, lk_tensor **out) {
  static const lk_node_type type = {"max or min", sizeof(reduction), .backward = shared_extreme_backward,
                                    .differentiable_backward = shared_extreme_backward};
  reduction plan;
  LK_TRY(describe_extreme(x, dims, keepdim, &plan));
  plan.nan_wins = nan_wins;
  LK_AUTO lk_tensor *kept = NULL;
  LK_TRY(lk_tensor_choose(&extreme_kernels[which], x, plan.dims, &kept, NULL));
  LK_AUTO lk_tensor *y = lk_tensor_retain(kept);
  LK_TRY(finish(&type, &plan, x, x->dtype, (lk_tensor *[2]){x, kept}, &y));
  return lk_tensor_move(&y, out);
}

lk_status lk_extreme_value(lk_extreme which, lk_tensor *x, const lk_dims *dims, bool keepdim,
                           lk_tensor **out) {
  return shared_extreme(which, x, dims, keepdim, false, out);
}

lk_status lk_read_extreme(lk_extreme which, lk_tensor *x, double *out) {
  LK_NO_GRAD();
  LK_AUTO lk_tensor *extreme = NULL;
  lk_scalar value;
  LK_TRY(lk_extreme_value(which, x, NULL, false, &extreme));
  LK_TRY(lk_tensor_item(extreme, &value));
  *out = lk_scalar_to_real(value);
  return LK_OK;
}

static lk_status first_extreme_backward(lk_node *node, lk_tensor *const *grad, lk_tensor **into) {
  const reduction *plan = node->state;
  LK_AUTO lk_tensor *kept = NULL;
  LK_TRY(kept_gradient(node, grad[0], &kept));
  return lk_scatter_into_zeros(&plan->input, plan->dims ? __builtin_ctz(plan->dims) : 0, node->saved[0], kept,
                               &into[0]);
}

lk_status lk_extreme_position(lk_extreme which, lk_tensor *x, const int64_t *dim, bool keepdim,
                              lk_tensor **values, lk_tensor **positions) {
  static const lk_node_type type = {"max or min", sizeof(reduction), .backward = first_extreme_backward,
                                    .differentiable_backward = first_extreme_backward};
  reduction plan;
  LK_TRY(describe_extreme(x, dim ? &(lk_dims){1, {*dim}} : NULL, keepdim, &plan));
  LK_AUTO lk_tensor *y = NULL;
  LK_AUTO lk_tensor *winners = NULL;
  LK_TRY(lk_tensor_choose(&extreme_kernels[which], x, plan.dims, &y, &winners));
  if (values) LK_TRY(finish(&type, &plan, x, x->dtype, (lk_tensor *[2]){winners}, &y));
  LK_TRY(lk_tensor_reshaped(winners, &plan.result, positions));
  return values ? lk_tensor_move(&y, values) : LK_OK;
}

#define REDUCING "tensor x, dims? dim, bool keepdim = false"

static lk_status call_accumulating(lk_status (*function)(lk_tensor *, const lk_dims *, bool, lk_tensor **),
                                   const lk_value *in, lk_results *out) {
  LK_AUTO lk_tensor *x = NULL;
  lk_device *device = in[0].tensor->storage->device;
  LK_TRY(lk_to(in[0].tensor, in[3].given ? in[3].dtype : in[0].tensor->dtype, device, &x));
  LK_TRY(function(x, in[1].given ? &in[1].dims : NULL, in[2].flag, &out->tensor));
  return in[3].given ? lk_to(out->tensor, in[3].dtype, device, &out->tensor) : LK_OK;
}

/* Bytes add up exactly in int64, so their sum can be converted in place of each of them. */
static bool sums_bytes(const lk_value *in) {
  return in[3].given && lk_dtype_size(in[0].tensor->dtype) == 1 && in[3].dtype != LK_BOOL;
}

static lk_status call_on_bytes(bool averages, const lk_value *in, lk_results *out) {
  reduction plan;
  const lk_dims *dims = in[1].given ? &in[1].dims : NULL;
  LK_TRY(describe(in[0].tensor, dims, in[2].flag, &plan));
  LK_TRY(lk_sum(in[0].tensor, dims, in[2].flag, &out->tensor));
  if (averages) {
    LK_TRY(lk_tensor_cast(&out->tensor, LK_FLOAT64));
    LK_TRY(LK_APPLY(div, &out->tensor, LK_TENSOR(out->tensor), LK_INTEGER(plan.size)));
  }
  return lk_tensor_cast(&out->tensor, in[3].dtype);
}

LK_OP(sum, REDUCING ", *, dtype? dtype -> tensor", "The sum over some dimensions, or all.") {
  return sums_bytes(in) ? call_on_bytes(false, in, out) : call_accumulating(lk_sum, in, out);
}

LK_OP(mean, REDUCING ", *, dtype? dtype -> tensor", "The mean over some dimensions, or all.") {
  if (sums_bytes(in) && lk_dtype_is_floating(in[3].dtype)) return call_on_bytes(true, in, out);
  return call_accumulating(lk_mean, in, out);
}

LK_OP(prod, REDUCING ", *, dtype? dtype -> tensor", "The product over some dimensions, or all.") {
  return call_accumulating(lk_prod, in, out);
}

LK_OP(amax, REDUCING " -> tensor", "The greatest value over some dimensions, or all.") {
  return lk_extreme_value(LK_MAXIMUM, in[0].tensor, in[1].given ? &in[1].dims : NULL, in[2].flag,
                          &out->tensor);
}

LK_OP(amin, REDUCING " -> tensor", "The least value over some dimensions, or all.") {
  return lk_extreme_value(LK_MINIMUM, in[0].tensor, in[1].given ? &in[1].dims : NULL, in[2].flag,
                          &out->tensor);
}

#define CHOOSING "tensor x, index? dim, bool keepdim = false"
#define CHOOSING_OR_PAIR "tensor x, index|tensor? dim, bool keepdim = false -> tensor, tensor?"

static lk_status call_extreme(lk_extreme which, const lk_value *in, lk_results *out) {
  if (in[1].is_tensor) {
    LK_REQUIRE(!in[2].flag, "keepdim needs a dimension, but the second argument is a tensor");
    return lk_elementwise(which == LK_MAXIMUM ? lk_formula_maximum : lk_formula_minimum,
                          (lk_operand[]){in[0].operand, in[1].operand}, &out->tensor);
  }
  if (!in[1].given) return shared_extreme(which, in[0].tensor, NULL, in[2].flag, true, &out->tensor);
  return lk_extreme_position(which, in[0].tensor, &in[1].index, in[2].flag, &out->tensor, &out->second);
}

LK_OP(max, CHOOSING_OR_PAIR,
      "The greatest value or, along dim, the greatest values and their indices. Of two tensors, it is "
      "maximum.") {
  return call_extreme(LK_MAXIMUM, in, out);
}

LK_OP(min, CHOOSING_OR_PAIR,
      "The least value or, along dim, the least values and their indices. Of two tensors, it is minimum.") {
  return call_extreme(LK_MINIMUM, in, out);
}

LK_OP(argmax, CHOOSING " -> tensor", "The index, from 0, of the first greatest value.") {
  return lk_extreme_position(LK_MAXIMUM, in[0].tensor, in[1].given ? &in[1].index : NULL, in[2].flag, NULL,
                             &out->tensor);
}

LK_OP(argmin, CHOOSING " -> tensor", "The index, from 0, of the first least value.") {
  return lk_extreme_position(LK_MINIMUM, in[0].tensor, in[1].given ? &in[1].index : NULL, in[2].flag, NULL,
                             &out->tensor);
}
