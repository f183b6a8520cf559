/* Each pass over a row finds it in the cache, and the row being written serves as scratch. */
#include "kernels/row_norm.h"
#include "backends/cpu/element.h"

#include <string.h>

/* The centre is held in two parts, so that a row far from zero keeps its precision without leaving T. */
typedef struct row_statistics {
  T centre, remainder, scale;
} row_statistics;

static inline row_statistics statistics_of(Wide centre, Wide scale) {
  return (row_statistics){(T)centre, (T)(centre - (T)centre), (T)scale};
}

static inline row_statistics saved_statistics(const lk_row_norm_arguments *p, int64_t row) {
  return statistics_of(p->statistics[2 * row], p->statistics[2 * row + 1]);
}

static inline T normal(T x, row_statistics row) { return (x - row.centre - row.remainder) * row.scale; }

LK_VECTORISED static void forward_rows(const void *context, int64_t first, int64_t end) {
  const lk_row_norm_arguments *p = context;
  const T *weight = p->weight, *bias = p->bias;
  int64_t columns = p->columns;
  for (int64_t row = first; row < end; row++) {
    const T *x = (const T *)p->input + row * columns;
    T *y = (T *)p->output + row * columns;
    if (p->addend) {
      const T *addend = (const T *)p->addend + row * columns;
      T *sum = (T *)p->sum + row * columns;
      for (int64_t i = 0; i < columns; i++) sum[i] = x[i] + addend[i];
      x = sum;
    }
    Wide centre = p->centred ? lk_cpu_sum(x, columns) / (Wide)columns : 0;
    row_statistics at = statistics_of(centre, 1);
    for (int64_t i = 0; i < columns; i++) y[i] = normal(x[i], at) * normal(x[i], at);
    Wide scale = 1 / sqrt(lk_cpu_sum(y, columns) / (Wide)columns + p->eps);
    at.scale = (T)scale;
    for (int64_t i = 0; i < columns; i++) y[i] = normal(x[i], at) * (weight ? weight[i] : 1);
    if (bias) {
      for (int64_t i = 0; i < columns; i++) y[i] += bias[i];
    }
    p->statistics[2 * row] = centre;
    p->statistics[2 * row + 1] = scale;
  }
}

static lk_status row_norm(lk_device *device, const void *arguments) {
  (void)device;
  const lk_row_norm_arguments *p = arguments;
  lk_cpu_parallel(p->rows, 3 * p->rows * p->columns, forward_rows, p);
  return LK_OK;
}
LK_CPU_KERNEL("row_norm", row_norm);

LK_VECTORISED static void backward_rows(const void *context, int64_t first, int64_t end) {
  const lk_row_norm_arguments *p = context;
  const T *weight = p->weight;
  int64_t columns = p->columns;
  for (int64_t row = first; row < end; row++) {
    const T *x = (const T *)p->input + row * columns, *g = (const T *)p->grad + row * columns;
    T *out = (T *)p->grad_input + row * columns;
    row_statistics at = saved_statistics(p, row);
    for (int64_t i = 0; i < columns; i++) out[i] = g[i] * (weight ? weight[i] : 1) * normal(x[i], at);
    T slope = (T)(lk_cpu_sum(out, columns) / (Wide)columns);
    for (int64_t i = 0; i < columns; i++) out[i] = g[i] * (weight ? weight[i] : 1);
    T mean = p->centred ? (T)(lk_cpu_sum(out, columns) / (Wide)columns) : 0;
    for (int64_t i = 0; i < columns; i++) out[i] = (out[i] - mean - normal(x[i], at) * slope) * at.scale;
    if (p->grad_sum) {
      const T *grad_sum = (const T *)p->grad_sum + row * columns;
      for (int64_t i = 0; i < columns; i++) out[i] += grad_sum[i];
    }
    if (p->grad_addend) memcpy((T *)p->grad_addend + row * columns, out, (size_t)columns * sizeof(T));
  }
}

enum { STRIP = 128 };

/* A thread sums whole columns, so their order does not depend on how many threads there are. */
LK_VECTORISED static void backward_strips(const void *context, int64_t first_strip, int64_t end_strip) {
  const lk_row_norm_arguments *p = context;
  for (int64_t strip = first_strip; strip < end_strip; strip++) {
    int64_t first = strip * STRIP, width = LK_MIN(STRIP, p->columns - first);
    Wide products[STRIP] = {0}, sums[STRIP] = {0};
    for (int64_t row = 0; row < p->rows; row++) {
      const T *x = (const T *)p->input + row * p->columns + first;
      const T *g = (const T *)p->grad + row * p->columns + first;
      row_statistics at = saved_statistics(p, row);
#pragma omp simd
      for (int64_t i = 0; i < width; i++) {
        products[i] += g[i] * normal(x[i], at);
        sums[i] += g[i];
      }
    }
    for (int64_t i = 0; i < width; i++) {
      if (p->grad_weight) ((T *)p->grad_weight)[first + i] = (T)products[i];
      if (p->grad_bias) ((T *)p->grad_bias)[first + i] = (T)sums[i];
    }
  }
}

static lk_status row_norm_backward(lk_device *device, const void *arguments) {
  (void)device;
  const lk_row_norm_arguments *p = arguments;
  int64_t count = p->rows * p->columns;
  if (p->grad_input) lk_cpu_parallel(p->rows, 4 * count, backward_rows, p);
  if (p->grad_weight || p->grad_bias)
    lk_cpu_parallel(LK_CEIL_DIV(p->columns, STRIP), 2 * count, backward_strips, p);
  return LK_OK;
}
LK_CPU_KERNEL("row_norm_backward", row_norm_backward);
