#include "kernels/loss.h"
#include "backends/cpu/floating/exponentials.h"

#include <string.h>

static inline T weight_of(const lk_cross_entropy_arguments *p, int64_t target) {
  return p->weight ? ((const T *)p->weight)[target] : 1;
}

/* Mixes in the loss and the mass of a target that is spread over every class. */
__attribute__((always_inline)) static inline void smooth(const lk_cross_entropy_arguments *p, const T *logits,
                                                         T *norms, T *loss) {
  enum { BLOCK = 1024 };
  const T *weight = p->weight;
  T terms[BLOCK], maximum = norms[LK_ROW_MAXIMUM], log_sum = norms[LK_ROW_LOG_SUM];
  Wide losses = 0, mass = weight ? lk_cpu_sum(weight, p->classes) : (Wide)p->classes;
  for (int64_t first = 0; first < p->classes; first += BLOCK) {
    int64_t length = LK_MIN(BLOCK, p->classes - first);
    for (int64_t i = 0; i < length; i++) terms[i] = log_sum - (logits[first + i] - maximum);
    for (int64_t i = 0; weight && i < length; i++) terms[i] *= weight[first + i];
    losses += lk_cpu_sum(terms, length);
  }
  double share = p->smoothing / (double)p->classes;
  *loss = (T)((1 - p->smoothing) * *loss + share * losses);
  norms[LK_ROW_MASS] = (T)((1 - p->smoothing) * norms[LK_ROW_MASS] + share * mass);
}

LK_VECTORISED static void forward_rows(const void *context, int64_t first, int64_t end) {
  const lk_cross_entropy_arguments *p = context;
  for (int64_t row = first; row < end; row++) {
    const T *logits = (const T *)p->logits + row * p->classes;
    T *loss = (T *)p->losses + row, *norms = (T *)p->norms + LK_ROW_NORMS * row;
    int64_t target = p->target[row];
    *loss = 0;
    if (target == p->ignore_index) continue;
    T maximum = norms[LK_ROW_MAXIMUM] = lk_cpu_row_maximum(logits, p->classes);
    norms[LK_ROW_LOG_SUM] = (T)log(lk_cpu_sum_exponentials(logits, p->classes, maximum, NULL));
    norms[LK_ROW_MASS] = weight_of(p, target);
    *loss = norms[LK_ROW_MASS] * (norms[LK_ROW_LOG_SUM] - (logits[target] - maximum));
    if (p->smoothing > 0) smooth(p, logits, norms, loss);
  }
}

static lk_status cross_entropy(lk_device *device, const void *arguments) {
  (void)device;
  const lk_cross_entropy_arguments *p = arguments;
  Wide weights = 0;
  for (int64_t row = 0; row < p->rows; row++) {
    int64_t target = p->target[row];
    if (target == p->ignore_index) continue;
    LK_REQUIRE(target >= 0 && target < p->classes, LK_TARGET_FAULT, (long long)target, (long long)p->classes);
    weights += weight_of(p, target);
  }
  lk_cpu_parallel(p->rows, 4 * p->rows * p->classes, forward_rows, p);
  Wide divisor = p->averages ? weights : 1;
  *(T *)p->divisor = (T)divisor;
  *(T *)p->total = (T)(lk_cpu_sum(p->losses, p->rows) / divisor);
  return LK_OK;
}
LK_CPU_KERNEL("cross_entropy", cross_entropy);

LK_VECTORISED static void backward_rows(const void *context, int64_t first, int64_t end) {
  const lk_cross_entropy_arguments *p = context;
  int64_t classes = p->classes;
  for (int64_t row = first; row < end; row++) {
    const T *logits = (const T *)p->logits + row * classes, *norms = (const T *)p->norms + LK_ROW_NORMS * row;
    T *out = (T *)p->grad_logits + row * classes;
    int64_t target = p->target[row];
    if (target == p->ignore_index || target < 0 || target >= classes) {
      memset(out, 0, (size_t)classes * sizeof(T));
      continue;
    }
    T grad = ((const T *)p->grad)[row * p->grad_stride], divisor = *(const T *)p->divisor;
    T scale = norms[LK_ROW_MASS] * grad / divisor;
    T maximum = norms[LK_ROW_MAXIMUM], log_sum = norms[LK_ROW_LOG_SUM];
#pragma omp simd
    for (int64_t i = 0; i < classes; i++) out[i] = scale * exp(logits[i] - maximum - log_sum);
    out[target] -= (T)(1 - p->smoothing) * weight_of(p, target) * grad / divisor;
    if (p->smoothing == 0) continue;
    T share = (T)(p->smoothing / (double)classes) * grad / divisor;
    for (int64_t i = 0; i < classes; i++) out[i] -= share * weight_of(p, i);
  }
}

static lk_status cross_entropy_backward(lk_device *device, const void *arguments) {
  (void)device;
  const lk_cross_entropy_arguments *p = arguments;
  lk_cpu_parallel(p->rows, 4 * p->rows * p->classes, backward_rows, p);
  return LK_OK;
}
LK_CPU_KERNEL("cross_entropy_backward", cross_entropy_backward);
