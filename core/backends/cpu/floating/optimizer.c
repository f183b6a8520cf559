#include "kernels/optimizer.h"
#include "backends/cpu/element.h"

typedef struct job {
  const lk_optimizer_arguments *arguments;
  const lk_update *update;
  lk_cpu_range rule;
} job;

/* Settings are copied, so that the compiler knows that no write changes them. */
LK_VECTORISED static void sgd_range(const void *context, int64_t first, int64_t end) {
  const lk_sgd_settings settings = ((const job *)context)->arguments->sgd;
  const lk_update update = *((const job *)context)->update;
#pragma omp simd
  for (int64_t i = first; i < end; i++) LK_SGD_UPDATE(settings, update, i);
}

LK_VECTORISED static void adam_range(const void *context, int64_t first, int64_t end) {
  const lk_adam_settings settings = ((const job *)context)->arguments->adam;
  const lk_update update = *((const job *)context)->update;
#pragma omp simd
  for (int64_t i = first; i < end; i++) LK_ADAM_UPDATE(settings, update, i);
}

#ifdef LK_ELEMENT_FLOAT32
/* These take the dtype as a constant, so that each loop has one conversion and can be vectorised. */
static inline void widen_block(lk_dtype dtype, const lk_update *block, float *grad) {
  float *master = block->parameter;
  const uint16_t *rounded = block->rounded, *narrow_grad = block->grad;
#pragma omp simd
  for (int64_t i = 0; i < block->count; i++) {
    master[i] = lk_master_weight(dtype, master[i], rounded[i]);
    grad[i] = lk_half_to_float(dtype, narrow_grad[i]);
  }
}

static inline void round_block(lk_dtype dtype, const lk_update *block) {
  const float *master = block->parameter;
  uint16_t *rounded = block->rounded;
#pragma omp simd
  for (int64_t i = 0; i < block->count; i++) rounded[i] = lk_half_from_float(dtype, master[i]);
}

/* Applies the float32 rule to the master weights, in blocks that stay in the cache. */
LK_VECTORISED static void master_range(const void *context, int64_t first, int64_t end) {
  enum { BLOCK = 1024 };
  const job *whole = context;
  bool is_bfloat16 = whole->arguments->dtype == LK_BFLOAT16;
  float grad[BLOCK];
  for (; first < end; first += BLOCK) {
    lk_update block = *whole->update;
    block.count = LK_MIN(end - first, BLOCK);
    block.parameter = (float *)block.parameter + first;
    block.rounded += first;
    block.grad = (const uint16_t *)block.grad + first;
    for (int i = 0; i < 2 && block.moment[i]; i++) block.moment[i] = (float *)block.moment[i] + first;
    is_bfloat16 ? widen_block(LK_BFLOAT16, &block, grad) : widen_block(LK_FLOAT16, &block, grad);
    block.grad = grad;
    whole->rule(&(job){.arguments = whole->arguments, .update = &block}, 0, block.count);
    is_bfloat16 ? round_block(LK_BFLOAT16, &block) : round_block(LK_FLOAT16, &block);
  }
}
#endif

static lk_status update_all(const lk_optimizer_arguments *arguments, lk_cpu_range rule) {
  lk_cpu_range range = rule;
#ifdef LK_ELEMENT_FLOAT32
  if (arguments->dtype != LK_FLOAT32) range = master_range;
#endif
  for (const lk_update *update = arguments->updates; update < arguments->updates + arguments->count;
       update++) {
    lk_cpu_parallel(update->count, 2 * update->count, range, &(job){arguments, update, rule});
  }
  return LK_OK;
}

static lk_status sgd(lk_device *device, const void *arguments) {
  (void)device;
  return update_all(arguments, sgd_range);
}
LK_CPU_KERNEL("sgd", sgd);

static lk_status adam(lk_device *device, const void *arguments) {
  (void)device;
  return update_all(arguments, adam_range);
}
LK_CPU_KERNEL("adam", adam);
