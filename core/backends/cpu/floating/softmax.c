#include "kernels/softmax.h"
#include "backends/cpu/floating/exponentials.h"

LK_VECTORISED static void forward_rows(const void *context, int64_t first, int64_t end) {
  const lk_softmax_arguments *p = context;
  int64_t columns = p->columns;
  for (int64_t row = first; row < end; row++) {
    const T *x = (const T *)p->input + row * columns;
    T *y = (T *)p->output + row * columns;
    T maximum = lk_cpu_row_maximum(x, columns);
    Wide sum = lk_cpu_sum_exponentials(x, columns, maximum, y);
    if (p->logarithm) {
      T log_sum = (T)log(sum);
      for (int64_t i = 0; i < columns; i++) y[i] = x[i] - maximum - log_sum;
    } else {
      T scale = (T)(1 / sum);
      for (int64_t i = 0; i < columns; i++) y[i] *= scale;
    }
  }
}

LK_VECTORISED static void backward_rows(const void *context, int64_t first, int64_t end) {
  const lk_softmax_arguments *p = context;
  int64_t columns = p->columns;
  for (int64_t row = first; row < end; row++) {
    const T *y = (const T *)p->input + row * columns, *g = (const T *)p->grad + row * columns;
    T *out = (T *)p->output + row * columns;
    if (p->logarithm) {
      T sum = (T)lk_cpu_sum(g, columns);
#pragma omp simd
      for (int64_t i = 0; i < columns; i++) out[i] = g[i] - exp(y[i]) * sum;
    } else {
      for (int64_t i = 0; i < columns; i++) out[i] = g[i] * y[i];
      T dot = (T)lk_cpu_sum(out, columns);
      for (int64_t i = 0; i < columns; i++) out[i] = y[i] * (g[i] - dot);
    }
  }
}

static lk_status softmax(lk_device *device, const void *arguments) {
  (void)device;
  const lk_softmax_arguments *p = arguments;
  lk_cpu_parallel(p->rows, 4 * p->rows * p->columns, p->grad ? backward_rows : forward_rows, p);
  return LK_OK;
}
LK_CPU_KERNEL("softmax", softmax);
LK_CPU_KERNEL("softmax_backward", softmax);
