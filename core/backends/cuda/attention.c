/* Which calls the fused kernels take, and the check that comes before the first. */
#include "backends/cuda/attention.h"

#include "backends/cuda/self_check.h"
#include "ops/arithmetic.h"
#include "ops/create.h"
#include "ops/matmul.h"
#include "ops/reduce.h"
#include "ops/view.h"
#include "tensor/copy.h"

#include <math.h>

enum { QUERY, KEY, VALUE, GRAD, INPUT_COUNT };
enum { RESULT = GRAD, RESULT_COUNT }; /* after the gradients of the first three */

/* More than one block takes, and no multiple of a tile. */
enum { LENGTH = 139 };

static lk_attention_options options_for(const lk_tensor *query) {
  return (lk_attention_options){.scale = 1 / sqrt((double)lk_tensor_size(query, 1)), .causal = true};
}

static lk_status run_fused(lk_device *device, lk_tensor *const *given, lk_tensor **results) {
  const lk_shape *shape = &given[QUERY]->layout.shape;
  LK_AUTO_LIST lk_tensor_list inputs = {0};
  LK_AUTO lk_tensor *statistics = NULL;
  LK_TRY(lk_tensor_list_new(INPUT_COUNT, &inputs));
  LK_TRY(lk_tensor_new(&(lk_shape){2, {LENGTH, LK_ATTENTION_STATISTICS}}, LK_FLOAT32, device, &statistics));
  lk_attention_arguments p = {.queries = LENGTH,
                              .keys = LENGTH,
                              .width = shape->size[1],
                              .value_width = shape->size[1],
                              .options = options_for(given[QUERY]),
                              .statistics = lk_tensor_data(statistics)};
  lk_attention_operand *operands[] = {&p.query, &p.key, &p.value, &p.grad};
  lk_attention_operand *outputs[] = {&p.grad_query, &p.grad_key, &p.grad_value, &p.output};
  for (int i = 0; i < INPUT_COUNT; i++) {
    LK_TRY(lk_tensor_duplicate(given[i], LK_BFLOAT16, device, &inputs.items[i]));
    LK_TRY(lk_tensor_zeros(shape, LK_BFLOAT16, device, &results[i]));
    *operands[i] =
        (lk_attention_operand){lk_tensor_data(inputs.items[i]), .row_stride = p.width, .column_stride = 1};
    *outputs[i] = *operands[i];
    outputs[i]->data = lk_tensor_data(results[i]);
  }
  p.result = p.output;
  LK_TRY(lk_cuda_attention(device, &p));
  return lk_cuda_attention_backward(device, &p);
}

static lk_status transpose_times(lk_tensor *a, lk_tensor *b, lk_tensor **out) {
  LK_TRY(lk_transpose(a, 0, 1, out));
  return lk_matmul(*out, b, out);
}

/* The composed path gives the weights, as its result for the identity. The gradients are written out because
 * a graph made here would join a checkpointed segment that is being recorded. */
static lk_status run_plain(lk_tensor *const *in, lk_tensor **results) {
  lk_attention_options options = options_for(in[QUERY]);
  lk_shape square = {2, {LENGTH, LENGTH}};
  LK_AUTO lk_tensor *weights = NULL;
  LK_AUTO lk_tensor *slopes = NULL;
  LK_AUTO lk_tensor *term = NULL;
  LK_TRY(lk_tensor_zeros(&square, LK_FLOAT32, lk_device_cpu(), &term));
  for (int64_t i = 0; i < LENGTH; i++) ((float *)lk_tensor_data(term))[i * LENGTH + i] = 1;
  LK_TRY(lk_attention_composed(in[QUERY], in[KEY], term, NULL, &options, &square, &weights));
  LK_TRY(lk_matmul(weights, in[VALUE], &results[RESULT]));
  LK_TRY(transpose_times(weights, in[GRAD], &results[VALUE]));

  LK_TRY(lk_linear(in[GRAD], in[VALUE], NULL, &slopes));
  LK_TRY(LK_APPLY(mul, &term, LK_TENSOR(slopes), LK_TENSOR(weights)));
  LK_TRY(lk_sum(term, &(lk_dims){1, {1}}, true, &term));
  LK_TRY(LK_APPLY(sub, &slopes, LK_TENSOR(slopes), LK_TENSOR(term)));
  LK_TRY(LK_APPLY(mul, &slopes, LK_TENSOR(slopes), LK_TENSOR(weights)));
  LK_TRY(LK_APPLY(mul, &slopes, LK_TENSOR(slopes), LK_REAL(options.scale)));
  LK_TRY(lk_matmul(slopes, in[KEY], &results[QUERY]));
  return transpose_times(slopes, in[QUERY], &results[KEY]);
}

static lk_status try_width(lk_device *device, int width, double *error) {
  LK_AUTO_LIST lk_tensor_list inputs = {0};
  LK_AUTO_LIST lk_tensor_list fused = {0};
  LK_AUTO_LIST lk_tensor_list plain = {0};
  LK_TRY(lk_tensor_list_new(INPUT_COUNT, &inputs));
  LK_TRY(lk_tensor_list_new(RESULT_COUNT, &fused));
  LK_TRY(lk_tensor_list_new(RESULT_COUNT, &plain));
  for (int i = 0; i < INPUT_COUNT; i++)
    LK_TRY(lk_cuda_sample(&(lk_shape){2, {LENGTH, width}}, LK_FLOAT32, lk_device_cpu(), i, &inputs.items[i]));
  LK_TRY(run_fused(device, inputs.items, fused.items));
  LK_TRY(run_plain(inputs.items, plain.items));
  for (int i = 0; i < RESULT_COUNT; i++) LK_TRY(lk_cuda_compare(plain.items[i], fused.items[i], error));
  return LK_OK;
}

static lk_status offer(lk_device *device, const void *arguments) {
  static lk_cuda_self_check checks[] = {{"fused attention for heads up to 64 wide", "composed attention",
                                         try_width, .variant = LK_CUDA_WIDEST_HEAD / 2},
                                        {"fused attention for heads over 64 wide", "composed attention",
                                         try_width, .variant = LK_CUDA_WIDEST_HEAD}};
  const lk_attention_offer *p = arguments;
  int64_t widest = LK_MAX(p->width, p->value_width);
  *p->accepted = widest <= LK_CUDA_WIDEST_HEAD && (p->width | p->value_width) % 8 == 0 &&
                 LK_MAX(p->queries, p->keys) <= INT32_MAX / 2;
  return *p->accepted ? lk_cuda_trusts(device, &checks[widest > checks[0].variant], p->accepted) : LK_OK;
}
LK_KERNEL("attention_offer", LK_BFLOAT16, offer);
