/* This file decides which calls the fused kernels take, and checks those kernels before their first call. */
#include "backends/cuda/attention.h"

#include "backends/cuda/self_check.h"
#include "tensor/copy.h"

#include <math.h>

enum { QUERY, KEY, VALUE, GRAD, INPUT_COUNT };
enum { RESULT = GRAD, RESULT_COUNT }; /* after the gradients of the first three */

/* This length is more than one block takes, and is not a multiple of a tile. */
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

static float *row_of(const lk_tensor *matrix, int row) {
  return (float *)lk_tensor_data(matrix) + row * lk_tensor_size(matrix, 1);
}

static double dot(const float *a, const float *b, int64_t width) {
  double sum = 0;
  for (int64_t i = 0; i < width; i++) sum += (double)a[i] * b[i];
  return sum;
}

static void add_scaled(float *to, double factor, const float *from, int64_t width) {
  for (int64_t i = 0; i < width; i++) to[i] += (float)(factor * from[i]);
}

/* Computes causal attention and its gradients on the host, by their definitions. The samples are small
 * enough that no exponential overflows. */
static lk_status run_plain(lk_tensor *const *in, lk_tensor **results) {
  int64_t width = lk_tensor_size(in[QUERY], 1);
  double scale = options_for(in[QUERY]).scale;
  for (int i = 0; i < RESULT_COUNT; i++)
    LK_TRY(lk_tensor_zeros(&in[QUERY]->layout.shape, LK_FLOAT32, lk_device_cpu(), &results[i]));
  for (int q = 0; q < LENGTH; q++) {
    const float *query = row_of(in[QUERY], q), *grad = row_of(in[GRAD], q);
    double weights[LENGTH], total = 0;
    for (int k = 0; k <= q; k++) {
      weights[k] = exp(scale * dot(query, row_of(in[KEY], k), width));
      total += weights[k];
    }
    for (int k = 0; k <= q; k++) {
      weights[k] /= total;
      add_scaled(row_of(results[RESULT], q), weights[k], row_of(in[VALUE], k), width);
      add_scaled(row_of(results[VALUE], k), weights[k], grad, width);
    }
    double mean_slope = dot(grad, row_of(results[RESULT], q), width);
    for (int k = 0; k <= q; k++) {
      double slope = scale * weights[k] * (dot(grad, row_of(in[VALUE], k), width) - mean_slope);
      add_scaled(row_of(results[QUERY], q), slope, row_of(in[KEY], k), width);
      add_scaled(row_of(results[KEY], k), slope, query, width);
    }
  }
  return LK_OK;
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
