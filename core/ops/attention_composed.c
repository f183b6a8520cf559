/* This computes attention as two batched products around a softmax. It holds a weight for every pair of query
 * and key. */
#include "kernels/attention.h"

#include "ops/arithmetic.h"
#include "ops/attention_plan.h"
#include "ops/copy.h"
#include "ops/create.h"
#include "ops/matmul.h"
#include "ops/random.h"
#include "ops/reduce.h"
#include "ops/softmax.h"
#include "ops/view.h"
#include "tensor/layout.h"

#include <math.h>

static lk_status widen(lk_tensor *x, lk_tensor **out) {
  return lk_to(x, lk_dtype_widened(x->dtype), x->storage->device, out);
}

static lk_status count_to(int64_t end, lk_device *device, lk_tensor **out) {
  return lk_arange(lk_scalar_integer(0), lk_scalar_integer(end), lk_scalar_integer(1), LK_INT64, device, out);
}

static lk_status hide_later_keys(const lk_shape *scores, lk_tensor **bias) {
  lk_device *device = (*bias)->storage->device;
  LK_AUTO lk_tensor *queries = NULL;
  LK_AUTO lk_tensor *keys = NULL;
  LK_AUTO lk_tensor *visible = NULL;
  LK_TRY(count_to(scores->size[scores->ndim - 2], device, &queries));
  LK_TRY(count_to(scores->size[scores->ndim - 1], device, &keys));
  LK_TRY(lk_unsqueeze(queries, 1, &queries));
  LK_TRY(LK_APPLY(le, &visible, LK_TENSOR(keys), LK_TENSOR(queries)));
  return lk_where(visible, LK_TENSOR(*bias), LK_REAL(-INFINITY), bias);
}

/* Makes what the mask and causality add to the scores. It is no larger than they make it. */
static lk_status make_bias(const lk_tensor *like, lk_tensor *mask, bool causal, const lk_shape *scores,
                           lk_tensor **bias) {
  if (mask && mask->dtype != LK_BOOL) {
    LK_TRY(lk_to(mask, like->dtype, like->storage->device, bias));
  } else {
    LK_TRY(lk_full(&(lk_shape){1, {1}}, lk_scalar_integer(0), like->dtype, like->storage->device, bias));
    if (mask) LK_TRY(lk_where(mask, LK_TENSOR(*bias), LK_REAL(-INFINITY), bias));
  }
  return causal ? hide_later_keys(scores, bias) : LK_OK;
}

/* A query that sees no key would give NaN, so it is shown them all, and its result is dropped afterwards. */
static lk_status lift_blind_rows(lk_tensor **bias, lk_tensor **blind) {
  LK_TRY(LK_APPLY(eq, blind, LK_TENSOR(*bias), LK_REAL(-INFINITY)));
  LK_TRY(lk_all(*blind, &(lk_dims){1, {-1}}, true, blind));
  return lk_where(*blind, LK_INTEGER(0), LK_TENSOR(*bias), bias);
}

/* Gives the weights before dropout. With a mask, `blind` is true for the queries that see no key. */
static lk_status weigh(lk_tensor *query, lk_tensor *key, lk_tensor *mask, const lk_attention_options *options,
                       const lk_shape *scores, lk_tensor **weights, lk_tensor **blind) {
  LK_AUTO lk_tensor *x = NULL;
  LK_AUTO lk_tensor *factor = NULL;
  LK_TRY(widen(query, &x));
  LK_TRY(LK_APPLY(mul, &x, LK_TENSOR(x), LK_REAL(options->scale)));
  LK_TRY(widen(key, &factor));
  LK_TRY(lk_transpose(factor, -2, -1, &factor));
  LK_TRY(lk_matmul(x, factor, &x));
  if (mask || options->causal) {
    LK_AUTO lk_tensor *bias = NULL;
    LK_TRY(make_bias(x, mask, options->causal, scores, &bias));
    if (mask) LK_TRY(lift_blind_rows(&bias, blind));
    LK_TRY(LK_APPLY(add, &x, LK_TENSOR(x), LK_TENSOR(bias)));
  }
  LK_TRY(lk_softmax(x, -1, &x));
  if (!lk_shape_equal(&x->layout.shape, scores)) LK_TRY(lk_expand(x, scores, &x));
  return lk_tensor_move(&x, weights);
}

lk_status lk_attention_composed(lk_tensor *query, lk_tensor *key, lk_tensor *value, lk_tensor *mask,
                                const lk_attention_options *options, const lk_shape *scores,
                                lk_tensor **out) {
  LK_AUTO lk_tensor *x = NULL;
  LK_AUTO lk_tensor *factor = NULL;
  LK_AUTO lk_tensor *blind = NULL;
  LK_TRY(weigh(query, key, mask, options, scores, &x, &blind));
  LK_TRY(lk_dropout(x, options->dropout, &x));
  LK_TRY(widen(value, &factor));
  LK_TRY(lk_matmul(x, factor, &x));
  if (blind) LK_TRY(lk_where(blind, LK_INTEGER(0), LK_TENSOR(x), &x));
  return lk_to(x, query->dtype, query->storage->device, out);
}

/* Gives the transpose of `a` times `b`, which is widened first. */
static lk_status transposed_product(lk_tensor *a, lk_tensor *b, lk_tensor **out) {
  LK_AUTO lk_tensor *left = NULL;
  LK_AUTO lk_tensor *right = NULL;
  LK_TRY(lk_transpose(a, -2, -1, &left));
  LK_TRY(widen(b, &right));
  return lk_matmul(left, right, out);
}

/* Gives the gradient of the products of the queries and the keys. */
static lk_status score_gradient(const lk_attention_plan *plan, lk_tensor *weights, lk_tensor *value,
                                lk_tensor *grad, lk_tensor **out) {
  LK_AUTO lk_tensor *x = NULL;
  LK_AUTO lk_tensor *shares = NULL;
  LK_TRY(widen(value, &x));
  LK_TRY(lk_transpose(x, -2, -1, &x));
  LK_TRY(lk_matmul(grad, x, &x));
  LK_TRY(lk_dropout_again(x, plan->options.dropout, plan->stream, &x));
  LK_TRY(LK_APPLY(mul, &x, LK_TENSOR(x), LK_TENSOR(weights)));
  LK_TRY(lk_sum(x, &(lk_dims){1, {-1}}, true, &shares));
  LK_TRY(LK_APPLY(mul, &shares, LK_TENSOR(weights), LK_TENSOR(shares)));
  LK_TRY(LK_APPLY(sub, &x, LK_TENSOR(x), LK_TENSOR(shares)));
  return LK_APPLY(mul, out, LK_TENSOR(x), LK_REAL(plan->options.scale));
}

lk_status lk_attention_composed_backward(const lk_attention_plan *plan, lk_tensor *const *inputs,
                                         lk_tensor *grad, lk_tensor **gradients) {
  lk_tensor *query = inputs[LK_QUERY], *key = inputs[LK_KEY];
  lk_shape scores = lk_attention_matrices(plan->batch, lk_tensor_size(query, lk_tensor_ndim(query) - 2),
                                          lk_tensor_size(key, lk_tensor_ndim(key) - 2));
  LK_AUTO lk_tensor *weights = NULL;
  LK_AUTO lk_tensor *blind = NULL;
  LK_AUTO lk_tensor *wide = NULL;
  LK_AUTO lk_tensor *x = NULL;
  LK_TRY(weigh(query, key, inputs[LK_MASK], &plan->options, &scores, &weights, &blind));
  LK_TRY(widen(grad, &wide));
  if (blind) LK_TRY(lk_where(blind, LK_INTEGER(0), LK_TENSOR(wide), &wide));
  LK_TRY(lk_dropout_again(weights, plan->options.dropout, plan->stream, &x));
  LK_TRY(transposed_product(x, wide, &gradients[LK_VALUE]));
  LK_TRY(score_gradient(plan, weights, inputs[LK_VALUE], wide, &x));
  LK_TRY(transposed_product(x, query, &gradients[LK_KEY]));
  LK_TRY(widen(key, &wide));
  return lk_matmul(x, wide, &gradients[LK_QUERY]);
}
