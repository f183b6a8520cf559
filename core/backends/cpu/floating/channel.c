/* Loops run along `inner` or, where that is 1, along the channels. */
#include "backends/cpu/element.h"
#include "ops/channel_kernel.h"

typedef lk_channel_sums_arguments sums_arguments;
typedef lk_channel_affine_arguments affine_arguments;

/* Adds `count` neighbouring elements, each to a total of its own. Centres are `step` apart. */
static inline void add_terms(const sums_arguments *p, int64_t at, int64_t count, const double *centre,
                             int64_t step, double *sums, double *products) {
  const T *x = (const T *)p->input + at, *weights = p->weights ? (const T *)p->weights + at : x;
  bool weighted = p->weights != NULL;
#pragma omp simd
  for (int64_t i = 0; i < count; i++) {
    double deviation = x[i] - centre[i * step], given = weights[i], weight = weighted ? given : deviation;
    sums[i] += weight;
    products[i] += weight * deviation;
  }
}

LK_VECTORISED static void sum_columns(const void *context, int64_t first, int64_t end) {
  enum { BLOCK = 256 };
  const sums_arguments *p = context;
  for (int64_t start = first; start < end; start += BLOCK) {
    int64_t count = LK_MIN(BLOCK, end - start);
    double sums[BLOCK] = {0}, products[BLOCK] = {0};
    for (int64_t row = 0; row < p->sizes.outer; row++)
      add_terms(p, row * p->sizes.channels + start, count, p->centre + start, 1, sums, products);
    for (int64_t i = 0; i < count; i++) {
      p->sums[start + i] = sums[i] / p->divisor;
      p->products[start + i] = products[i] / p->divisor;
    }
  }
}

LK_VECTORISED static void sum_planes(const void *context, int64_t first, int64_t end) {
  const sums_arguments *p = context;
  int64_t inner = p->sizes.inner, whole = inner - inner % LK_LANES;
  for (int64_t channel = first; channel < end; channel++) {
    double centre = p->centre[channel], sums[LK_LANES] = {0}, products[LK_LANES] = {0};
    for (int64_t row = 0; row < p->sizes.outer; row++) {
      int64_t at = (row * p->sizes.channels + channel) * inner;
      for (int64_t i = 0; i < whole; i += LK_LANES)
        add_terms(p, at + i, LK_LANES, &centre, 0, sums, products);
      add_terms(p, at + whole, inner - whole, &centre, 0, sums, products);
    }
    for (int lane = 1; lane < LK_LANES; lane++) {
      sums[0] += sums[lane];
      products[0] += products[lane];
    }
    p->sums[channel] = sums[0] / p->divisor;
    p->products[channel] = products[0] / p->divisor;
  }
}

static int64_t cost_of(lk_channel_sizes sizes) { return sizes.outer * sizes.channels * sizes.inner; }

static lk_status channel_sums(lk_device *device, const void *arguments) {
  (void)device;
  const sums_arguments *p = arguments;
  lk_cpu_parallel(p->sizes.channels, cost_of(p->sizes), p->sizes.inner == 1 ? sum_columns : sum_planes, p);
  return LK_OK;
}
LK_CPU_KERNEL("channel_sums", channel_sums);

/* Maps `count` neighbouring elements, whose channels are `step` apart. */
static inline void map_run(const affine_arguments *p, int64_t at, int64_t count, int64_t channel,
                           int64_t step) {
  const T *x = (const T *)p->input + at;
  const double *centre = p->centre + channel, *scale = p->scale + channel, *shift = p->shift + channel;
  T *y = (T *)p->output + at;
  if (p->accumulate) {
#pragma omp simd
    for (int64_t i = 0; i < count; i++)
      y[i] += (T)((x[i] - centre[i * step]) * scale[i * step] + shift[i * step]);
  } else {
#pragma omp simd
    for (int64_t i = 0; i < count; i++)
      y[i] = (T)((x[i] - centre[i * step]) * scale[i * step] + shift[i * step]);
  }
}

LK_VECTORISED static void map_rows(const void *context, int64_t first, int64_t end) {
  const affine_arguments *p = context;
  for (int64_t row = first; row < end; row++) map_run(p, row * p->sizes.channels, p->sizes.channels, 0, 1);
}

LK_VECTORISED static void map_planes(const void *context, int64_t first, int64_t end) {
  const affine_arguments *p = context;
  for (int64_t plane = first; plane < end; plane++)
    map_run(p, plane * p->sizes.inner, p->sizes.inner, plane % p->sizes.channels, 0);
}

static lk_status channel_affine(lk_device *device, const void *arguments) {
  (void)device;
  const affine_arguments *p = arguments;
  if (p->sizes.inner == 1)
    lk_cpu_parallel(p->sizes.outer, cost_of(p->sizes), map_rows, p);
  else
    lk_cpu_parallel(p->sizes.outer * p->sizes.channels, cost_of(p->sizes), map_planes, p);
  return LK_OK;
}
LK_CPU_KERNEL("channel_affine", channel_affine);
