#include "ops/attention_plan.h"

#include "autograd/graph.h"
#include "kernels/attention.h"
#include "tensor/copy.h"

#include <math.h>

static lk_kernel forward_kernel = {.name = "attention"}, backward_kernel = {.name = "attention_backward"};

static int64_t rows_of(const lk_tensor *x) { return lk_tensor_size(x, lk_tensor_ndim(x) - 2); }

static int64_t columns_of(const lk_tensor *x) { return lk_tensor_size(x, lk_tensor_ndim(x) - 1); }

lk_shape lk_attention_matrices(lk_shape batch, int64_t rows, int64_t columns) {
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
  *out = spread(*held, lk_attention_matrices(*batch, rows_of(x), columns_of(x)));

  if (rows_of(x) == 1) out->row_stride = columns_of(x);
  return LK_OK;
}

/* `held` keeps any copies alive. */
static lk_status describe(const lk_attention_plan *plan, lk_tensor *const *inputs, lk_dtype dtype,
                          lk_tensor_list *held, lk_attention_arguments *out) {
  *out = (lk_attention_arguments){.batch = plan->batch,
                                  .queries = rows_of(inputs[LK_QUERY]),
                                  .keys = rows_of(inputs[LK_KEY]),
                                  .width = columns_of(inputs[LK_QUERY]),
                                  .value_width = columns_of(inputs[LK_VALUE]),
                                  .options = plan->options,
                                  .stream = plan->stream};
  LK_TRY(lk_tensor_list_new(LK_ATTENTION_INPUTS, held));
  LK_TRY(prepare(inputs[LK_QUERY], &plan->batch, dtype, &held->items[LK_QUERY], &out->query));
  LK_TRY(prepare(inputs[LK_KEY], &plan->batch, dtype, &held->items[LK_KEY], &out->key));
  LK_TRY(prepare(inputs[LK_VALUE], &plan->batch, dtype, &held->items[LK_VALUE], &out->value));
  if (!inputs[LK_MASK]) return LK_OK;
  out->mask_is_bool = inputs[LK_MASK]->dtype == LK_BOOL;
  lk_tensor_share(inputs[LK_MASK], &held->items[LK_MASK]);
  if (!out->mask_is_bool) LK_TRY(lk_tensor_cast(&held->items[LK_MASK], lk_dtype_widened(dtype)));
  out->mask = spread(held->items[LK_MASK], lk_attention_matrices(plan->batch, out->queries, out->keys));
  return LK_OK;
}

static lk_attention_operand written(const lk_tensor *x) {
  return x ? spread(x, x->layout.shape) : (lk_attention_operand){0};
}

lk_status lk_attention_run(const lk_attention_plan *plan, lk_tensor *const *inputs, lk_tensor *output,
                           lk_tensor **statistics) {
  lk_device *device = output->storage->device;
  LK_AUTO_LIST lk_tensor_list held = {0};
  lk_attention_arguments arguments;
  LK_TRY(describe(plan, inputs, output->dtype, &held, &arguments));
  arguments.output = written(output);
  if (output->dtype == LK_BFLOAT16) {
    lk_shape shape = lk_attention_matrices(plan->batch, arguments.queries, LK_ATTENTION_STATISTICS);
    LK_TRY(lk_tensor_new(&shape, LK_FLOAT32, device, statistics));
    arguments.statistics = lk_tensor_data(*statistics);
  }
  return lk_kernel_run(&forward_kernel, device, output->dtype, &arguments);
}

lk_status lk_attention_run_backward(const lk_attention_plan *plan, lk_tensor *const *inputs,
                                    lk_tensor *statistics, lk_tensor *output, lk_tensor *grad,
                                    lk_tensor *const *gradients) {
  lk_dtype dtype = lk_attention_kernel_dtype(grad);
  LK_AUTO_LIST lk_tensor_list held = {0};
  LK_AUTO lk_tensor *held_grad = NULL;
  lk_attention_arguments arguments;
  LK_TRY(describe(plan, inputs, dtype, &held, &arguments));
  LK_TRY(prepare(grad, &plan->batch, dtype, &held_grad, &arguments.grad));
  arguments.statistics = statistics ? lk_tensor_data(statistics) : NULL;
  arguments.result = written(output);
  arguments.grad_query = written(gradients[LK_QUERY]);
  arguments.grad_key = written(gradients[LK_KEY]);
  arguments.grad_value = written(gradients[LK_VALUE]);
  return lk_kernel_run(&backward_kernel, grad->storage->device, dtype, &arguments);
}

double lk_attention_usual_scale(int64_t width) { return width > 0 ? 1 / sqrt((double)width) : 1; }

lk_dtype lk_attention_kernel_dtype(const lk_tensor *query) {
  return lk_kernel_dtype(&forward_kernel, query->storage->device, query->dtype);
}

static lk_status can_fuse(lk_tensor *const *inputs, lk_dtype dtype, bool *accepted) {
  static lk_kernel offer_kernel = {.name = "attention_offer"};
  lk_device *device = inputs[LK_QUERY]->storage->device;
  bool is_empty = inputs[LK_QUERY]->numel == 0 || inputs[LK_KEY]->numel == 0 || inputs[LK_VALUE]->numel == 0;
  *accepted = !is_empty && !lk_graph_needed(&inputs[LK_MASK], 1) &&
              lk_kernel_find(&forward_kernel, device, (int)dtype);
  if (!*accepted || !lk_kernel_find(&offer_kernel, device, (int)dtype)) return LK_OK;
  lk_attention_offer offer = {rows_of(inputs[LK_QUERY]), rows_of(inputs[LK_KEY]),
                              columns_of(inputs[LK_QUERY]), columns_of(inputs[LK_VALUE]), accepted};
  return lk_kernel_run(&offer_kernel, device, dtype, &offer);
}

#define THREE_SHAPES "the query, key and value have shapes %s, %s and %s"
#define SHAPES_OF(inputs)                                                                           \
  LK_SHAPE_TEXT(&(inputs)[LK_QUERY]->layout.shape), LK_SHAPE_TEXT(&(inputs)[LK_KEY]->layout.shape), \
      LK_SHAPE_TEXT(&(inputs)[LK_VALUE]->layout.shape)

static lk_status check_inputs(lk_tensor *const *inputs, lk_shape *batch) {
  const lk_tensor *query = inputs[LK_QUERY];
  LK_TRY(lk_tensor_check_floating(query));
  *batch = (lk_shape){0};
  for (int i = LK_QUERY; i <= LK_VALUE; i++) {
    LK_TRY(lk_tensor_check_same_device(query, inputs[i]));
    LK_REQUIRE(inputs[i]->dtype == query->dtype, "the query is %s, but the %s is %s; convert one with :to",
               lk_dtype_name(query->dtype), i == LK_KEY ? "key" : "value", lk_dtype_name(inputs[i]->dtype));
    lk_shape leading = inputs[i]->layout.shape;
    leading.ndim -= 2;
    LK_REQUIRE(leading.ndim >= 0, THREE_SHAPES ", but each must be [..., length, width]", SHAPES_OF(inputs));
    LK_REQUIRE(lk_shape_broadcast(batch, &leading, batch) == LK_OK,
               THREE_SHAPES ", whose leading dimensions do not broadcast", SHAPES_OF(inputs));
  }
  LK_REQUIRE(columns_of(query) == columns_of(inputs[LK_KEY]),
             THREE_SHAPES ", but the query and the key must have the same last size", SHAPES_OF(inputs));
  LK_REQUIRE(rows_of(inputs[LK_KEY]) == rows_of(inputs[LK_VALUE]),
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

lk_status lk_attention_make_plan(lk_tensor *const *inputs, const lk_attention_options *options,
                                 lk_attention_plan *out, bool *fuses) {
  *out = (lk_attention_plan){.options = *options};
  LK_REQUIRE(options->dropout >= 0 && options->dropout <= 1, "dropout_p must be from 0 to 1, got %g",
             options->dropout);
  LK_TRY(check_inputs(inputs, &out->batch));
  lk_shape scores = lk_attention_matrices(out->batch, rows_of(inputs[LK_QUERY]), rows_of(inputs[LK_KEY]));
  int64_t score_count = 0;
  LK_TRY(lk_shape_count(&scores, &score_count));
  if (inputs[LK_MASK]) LK_TRY(check_mask(inputs[LK_MASK], inputs[LK_QUERY], &scores));
  LK_TRY(can_fuse(inputs, lk_attention_kernel_dtype(inputs[LK_QUERY]), fuses));
  if (*fuses && options->dropout > 0 && options->dropout < 1)
    out->stream = lk_random_take((uint64_t)LK_CEIL_DIV(score_count, 4));
  return LK_OK;
}
