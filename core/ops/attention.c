#include "ops/attention.h"

#include "autograd/graph.h"
#include "ops/attention_kernel.h"
#include "ops/view.h"
#include "tensor/copy.h"

#include <math.h>

static lk_kernel forward_kernel = {.name = "attention"}, backward_kernel = {.name = "attention_backward"};

enum { QUERY, KEY, VALUE, MASK, GRAD, OPERAND_COUNT };
enum { STATISTICS = MASK + 1, RESULT }; /* saved after the inputs, for a bfloat16 kernel */

/* Backward computes the weights again, so a node keeps nothing of their size. */
typedef struct attention_state {
  lk_shape batch;
  lk_attention_options options;
  lk_random stream;
} attention_state;

static int64_t rows_of(const lk_tensor *x) { return lk_tensor_size(x, lk_tensor_ndim(x) - 2); }

static int64_t columns_of(const lk_tensor *x) { return lk_tensor_size(x, lk_tensor_ndim(x) - 1); }

static lk_shape matrices(lk_shape batch, int64_t rows, int64_t columns) {
  batch.size[batch.ndim++] = rows;
  batch.size[batch.ndim++] = columns;
  return batch;
}

static lk_attention_operand spread(const lk_tensor *x, lk_shape shape) {
  lk_layout layout = lk_layout_expand(&x->layout, &shape);
  lk_attention_operand operand = {.data = lk_tensor_data(x),
                                  .row_stride = layout.stride[shape.ndim - 2],
                                  .column_stride = layout.stride[shape.ndim - 1]};
  for (int d = 0; d < shape.ndim - 2; d++) operand.batch_stride[d] = layout.stride[d];
  return operand;
}

static bool has_aligned_rows(const lk_tensor *x) {
  uintptr_t offsets = (uintptr_t)lk_tensor_data(x);
  for (int d = 0; d < lk_tensor_ndim(x) - 1; d++) {
    if (lk_tensor_size(x, d) > 1) offsets |= (uintptr_t)(x->layout.stride[d] * lk_dtype_size(x->dtype));
  }
  return offsets % 16 == 0;
}

/* Heads cut from a wider tensor are read where they lie. */
static lk_status prepare(lk_tensor *x, const lk_shape *batch, lk_dtype dtype, lk_tensor **held,
                         lk_attention_operand *out) {
  const int64_t *stride = x->layout.stride + lk_tensor_ndim(x) - 2;
  bool usable = x->dtype == dtype && stride[1] == 1 && stride[0] >= columns_of(x);
  if (dtype == LK_BFLOAT16 && !has_aligned_rows(x))
    LK_TRY(lk_tensor_duplicate(x, dtype, x->storage->device, held));
  else
    LK_TRY(usable ? lk_tensor_share(x, held) : lk_tensor_dense(x, dtype, held));
  *out = spread(*held, matrices(*batch, rows_of(x), columns_of(x)));

  if (rows_of(x) == 1) out->row_stride = columns_of(x);
  return LK_OK;
}

/* `held` keeps any copies alive. */
static lk_status describe(const attention_state *state, lk_tensor *const *inputs, lk_dtype dtype,
                          lk_tensor_list *held, lk_attention_arguments *out) {
  *out = (lk_attention_arguments){.batch = state->batch,
                                  .queries = rows_of(inputs[QUERY]),
                                  .keys = rows_of(inputs[KEY]),
                                  .width = columns_of(inputs[QUERY]),
                                  .value_width = columns_of(inputs[VALUE]),
                                  .options = state->options,
                                  .stream = state->stream};
  LK_TRY(lk_tensor_list_new(OPERAND_COUNT, held));
  LK_TRY(prepare(inputs[QUERY], &state->batch, dtype, &held->items[QUERY], &out->query));
  LK_TRY(prepare(inputs[KEY], &state->batch, dtype, &held->items[KEY], &out->key));
  LK_TRY(prepare(inputs[VALUE], &state->batch, dtype, &held->items[VALUE], &out->value));
  if (!inputs[MASK]) return LK_OK;
  out->mask_is_bool = inputs[MASK]->dtype == LK_BOOL;
  lk_tensor_share(inputs[MASK], &held->items[MASK]);
  if (!out->mask_is_bool) LK_TRY(lk_tensor_cast(&held->items[MASK], lk_dtype_widened(dtype)));
  out->mask = spread(held->items[MASK], matrices(state->batch, out->queries, out->keys));
  return LK_OK;
}

static lk_status attention_backward(lk_node *node, lk_tensor *const *grad, lk_tensor **into) {
  const attention_state *state = node->state;
  lk_device *device = grad[0]->storage->device;
  lk_dtype dtype = lk_kernel_dtype(&backward_kernel, device, grad[0]->dtype);
  LK_AUTO_LIST lk_tensor_list held = {0};
  lk_attention_arguments arguments;
  LK_TRY(describe(state, node->saved, dtype, &held, &arguments));
  LK_TRY(prepare(grad[0], &state->batch, dtype, &held.items[GRAD], &arguments.grad));
  if (dtype == LK_BFLOAT16) {
    arguments.statistics = lk_tensor_data(node->saved[STATISTICS]);
    arguments.result = lk_tensor_data(node->saved[RESULT]);
  }
  void **results[] = {&arguments.grad_query, &arguments.grad_key, &arguments.grad_value};
  for (int i = QUERY; i <= VALUE; i++) {
    if (!lk_node_wants(node, i)) continue;
    lk_shape shape = matrices(state->batch, rows_of(node->saved[i]), columns_of(node->saved[i]));
    LK_TRY(lk_tensor_new(&shape, dtype, device, &into[i]));
    *results[i] = lk_tensor_data(into[i]);
  }
  return lk_kernel_run(&backward_kernel, device, dtype, &arguments);
}

static lk_status fused(const attention_state *state, lk_tensor *const *inputs, lk_dtype dtype,
                       lk_tensor **out) {
  static const lk_node_type type = {"scaled_dot_product_attention", sizeof *state,
                                    .backward = attention_backward};
  lk_device *device = inputs[QUERY]->storage->device;
  lk_shape shape = matrices(state->batch, rows_of(inputs[QUERY]), columns_of(inputs[VALUE]));
  LK_AUTO_LIST lk_tensor_list held = {0};
  LK_AUTO lk_tensor *y = NULL;
  LK_AUTO lk_tensor *statistics = NULL;
  lk_attention_arguments arguments;
  LK_TRY(lk_tensor_new(&shape, dtype, device, &y));
  LK_TRY(describe(state, inputs, dtype, &held, &arguments));
  arguments.output = lk_tensor_data(y);
  if (dtype == LK_BFLOAT16) {
    shape.size[shape.ndim - 1] = LK_ATTENTION_STATISTICS;
    LK_TRY(lk_tensor_new(&shape, LK_FLOAT32, device, &statistics));
    arguments.statistics = lk_tensor_data(statistics);
  }
  LK_TRY(lk_kernel_run(&forward_kernel, device, dtype, &arguments));
  LK_TRY(lk_tensor_cast(&y, inputs[QUERY]->dtype));

  lk_node *node = NULL;
  LK_TRY(lk_node_record(&type, inputs, VALUE + 1, y, &node));
  if (node) *(attention_state *)node->state = *state;
  for (int i = QUERY; node && i <= MASK; i++) LK_TRY(lk_node_save(node, i, inputs[i]));
  if (node && statistics) {
    LK_TRY(lk_node_save(node, STATISTICS, statistics));
    LK_AUTO lk_tensor *result = NULL; /* a copy, since on every other path a script may change it in place */
    LK_TRY(lk_tensor_duplicate(y, dtype, device, &result));
    LK_TRY(lk_node_save(node, RESULT, result));
  }
  return lk_tensor_move(&y, out);
}

static lk_status can_fuse(lk_tensor *const *inputs, lk_dtype dtype, bool *accepted) {
  static lk_kernel offer_kernel = {.name = "attention_offer"};
  lk_device *device = inputs[QUERY]->storage->device;
  bool is_empty = inputs[QUERY]->numel == 0 || inputs[KEY]->numel == 0 || inputs[VALUE]->numel == 0;
  *accepted =
      !is_empty && !lk_graph_needed(&inputs[MASK], 1) && lk_kernel_find(&forward_kernel, device, (int)dtype);
  if (!*accepted || !lk_kernel_find(&offer_kernel, device, (int)dtype)) return LK_OK;
  lk_attention_offer offer = {rows_of(inputs[QUERY]), rows_of(inputs[KEY]), columns_of(inputs[QUERY]),
                              columns_of(inputs[VALUE]), accepted};
  return lk_kernel_run(&offer_kernel, device, dtype, &offer);
}

#define THREE_SHAPES "the query, key and value have shapes %s, %s and %s"
#define SHAPES_OF(inputs)                                                                     \
  LK_SHAPE_TEXT(&(inputs)[QUERY]->layout.shape), LK_SHAPE_TEXT(&(inputs)[KEY]->layout.shape), \
      LK_SHAPE_TEXT(&(inputs)[VALUE]->layout.shape)

static lk_status check_inputs(lk_tensor *const *inputs, lk_shape *batch) {
  const lk_tensor *query = inputs[QUERY];
  LK_TRY(lk_tensor_check_floating(query));
  *batch = (lk_shape){0};
  for (int i = QUERY; i <= VALUE; i++) {
    LK_TRY(lk_tensor_check_same_device(query, inputs[i]));
    LK_REQUIRE(inputs[i]->dtype == query->dtype, "the query is %s, but the %s is %s; convert one with :to",
               lk_dtype_name(query->dtype), i == KEY ? "key" : "value", lk_dtype_name(inputs[i]->dtype));
    lk_shape leading = inputs[i]->layout.shape;
    leading.ndim -= 2;
    LK_REQUIRE(leading.ndim >= 0, THREE_SHAPES ", but each must be [..., length, width]", SHAPES_OF(inputs));
    LK_REQUIRE(lk_shape_broadcast(batch, &leading, batch) == LK_OK,
               THREE_SHAPES ", whose leading dimensions do not broadcast", SHAPES_OF(inputs));
  }
  LK_REQUIRE(columns_of(query) == columns_of(inputs[KEY]),
             THREE_SHAPES ", but the query and the key must have the same last size", SHAPES_OF(inputs));
  LK_REQUIRE(rows_of(inputs[KEY]) == rows_of(inputs[VALUE]),
             THREE_SHAPES ", but the key and the value must have the same length", SHAPES_OF(inputs));
  return LK_OK;
}

static lk_status check_mask(const lk_tensor *mask, const lk_tensor *query, const lk_shape *scores) {
  LK_TRY(lk_tensor_check_same_device(query, mask));
  LK_REQUIRE(mask->dtype == LK_BOOL || mask->dtype == LK_FLOAT32 || mask->dtype == query->dtype,
             "attn_mask must be bool, float32 or of the query's dtype, got %s", lk_dtype_name(mask->dtype));
  LK_REQUIRE(lk_shape_expands_to(&mask->layout.shape, scores),
             "attn_mask has shape %s, which does not expand to [..., queries, keys], %s",
             LK_SHAPE_TEXT(&mask->layout.shape), LK_SHAPE_TEXT(scores));
  return LK_OK;
}

lk_status lk_attention(lk_tensor *query, lk_tensor *key, lk_tensor *value, lk_tensor *mask,
                       const lk_attention_options *options, lk_tensor **out) {
  lk_tensor *inputs[] = {query, key, value, mask};
  attention_state state = {.options = *options};
  LK_REQUIRE(options->dropout >= 0 && options->dropout <= 1, "dropout_p must be from 0 to 1, got %g",
             options->dropout);
  LK_TRY(check_inputs(inputs, &state.batch));
  lk_shape scores = matrices(state.batch, rows_of(query), rows_of(key));
  int64_t score_count = 0;
  LK_TRY(lk_shape_count(&scores, &score_count));
  if (mask) LK_TRY(check_mask(mask, query, &scores));

  lk_dtype dtype = lk_kernel_dtype(&forward_kernel, query->storage->device, query->dtype);
  bool fuses = false;
  LK_TRY(can_fuse(inputs, dtype, &fuses));
  if (!fuses) return lk_attention_composed(query, key, value, mask, options, &scores, out);
  if (options->dropout > 0 && options->dropout < 1)
    state.stream = lk_random_take((uint64_t)LK_CEIL_DIV(score_count, 4));
  return fused(&state, inputs, dtype, out);
}

/* Gives each group of query heads a copy of the head that it shares. */
static lk_status repeat_heads(lk_tensor *x, const lk_tensor *query, lk_tensor **out) {
  LK_REQUIRE(lk_tensor_ndim(x) >= 3 && lk_tensor_ndim(query) >= 3,
             "enable_gqa needs tensors of shape [..., heads, length, width]");
  int dim = lk_tensor_ndim(x) - 3;
  int64_t heads = lk_tensor_size(x, dim), wanted = lk_tensor_size(query, lk_tensor_ndim(query) - 3);
  if (heads == wanted || heads == 1) return lk_tensor_share(x, out);
  LK_REQUIRE(heads > 0 && wanted % heads == 0, "%lld query heads cannot share %lld heads evenly",
             (long long)wanted, (long long)heads);
  LK_TRY(lk_unsqueeze(x, dim + 1, out));
  lk_shape shape = (*out)->layout.shape;
  shape.size[dim + 1] = wanted / heads;
  LK_TRY(lk_expand(*out, &shape, out));
  return lk_flatten(*out, dim, dim + 1, out);
}

LK_FUNCTIONAL_OP(scaled_dot_product_attention,
                 "tensor query, tensor key, tensor value, tensor? attn_mask, number dropout_p = 0, "
                 "bool is_causal = false, *, number? scale, bool enable_gqa = false -> tensor",
                 "For each query, the values averaged by the softmax of its products with the keys.") {
  lk_tensor *query = in[0].tensor;
  LK_AUTO lk_tensor *key = lk_tensor_retain(in[1].tensor);
  LK_AUTO lk_tensor *value = lk_tensor_retain(in[2].tensor);
  if (in[7].flag) LK_TRY(repeat_heads(in[1].tensor, query, &key));
  if (in[7].flag) LK_TRY(repeat_heads(in[2].tensor, query, &value));
  lk_attention_options options = {.scale = 1, .dropout = in[4].number, .causal = in[5].flag};
  if (in[6].given)
    options.scale = in[6].number;
  else if (lk_tensor_ndim(query) > 0 && columns_of(query) > 0)
    options.scale = 1 / sqrt((double)columns_of(query));
  return lk_attention(query, key, value, in[3].tensor, &options, &out->tensor);
}
