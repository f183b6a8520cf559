#include "kernels/resample.h"
#include "backends/cpu/element.h"

#include <string.h>

static inline void add_scaled(T *restrict sum, const T *restrict values, T weight, int64_t count) {
#pragma omp simd
  for (int64_t i = 0; i < count; i++) sum[i] += weight * values[i];
}

/* `inner` is a constant where it is 1, so that the compiler drops the innermost loop. */
__attribute__((always_inline)) static inline void multiply(const lk_resample_arguments *p, int64_t block,
                                                           int64_t inner, bool transposed) {
  T *input = (T *)p->input + block * p->inputs * inner, *output = (T *)p->output + block * p->outputs * inner;
  memset(transposed ? input : output, 0, (size_t)((transposed ? p->inputs : p->outputs) * inner) * sizeof(T));
  for (int64_t o = 0; o < p->outputs; o++) {
    const T *weight = (const T *)p->weights + o * p->taps;
    for (int64_t i = p->spans[o].first; i < p->spans[o].end; i++) {
      T *from = input + i * inner, *to = output + o * inner;
      add_scaled(transposed ? from : to, transposed ? to : from, *weight++, inner);
    }
  }
}

LK_VECTORISED static void forward_blocks(const void *context, int64_t first, int64_t end) {
  const lk_resample_arguments *p = context;
  for (int64_t block = first; block < end; block++)
    p->inner == 1 ? multiply(p, block, 1, false) : multiply(p, block, p->inner, false);
}

LK_VECTORISED static void transposed_blocks(const void *context, int64_t first, int64_t end) {
  const lk_resample_arguments *p = context;
  for (int64_t block = first; block < end; block++)
    p->inner == 1 ? multiply(p, block, 1, true) : multiply(p, block, p->inner, true);
}

static lk_status run(lk_cpu_range blocks, const lk_resample_arguments *p) {
  lk_cpu_parallel(p->outer, p->outer * p->outputs * p->inner * LK_MIN(p->taps, 8), blocks, p);
  return LK_OK;
}

static lk_status resample(lk_device *device, const void *arguments) {
  (void)device;
  return run(forward_blocks, arguments);
}
LK_CPU_KERNEL("resample", resample);

static lk_status resample_transposed(lk_device *device, const void *arguments) {
  (void)device;
  return run(transposed_blocks, arguments);
}
LK_CPU_KERNEL("resample_transposed", resample_transposed);
