/* Loops run along `inner` or, where that is 1, along the channels. */
#include "kernels/channel.h"
#include "backends/cpu/element.h"

typedef lk_channel_sums_arguments sums_arguments;
typedef lk_channel_affine_arguments affine_arguments;

/* Adds `count` neighbouring elements, each to a total of its own. */
static inline void add_terms(const sums_arguments *p, int64_t at, int64_t count, const double *centre,
                             double *sums, double *products) {
  const T *x = (const T *)p->input + at, *weights = p->weights ? (const T *)p->weights + at : x;
  bool weighted = p->weights != NULL;
#pragma omp simd
  for (int64_t i = 0; i < count; i++) {
    double deviation = x[i] - centre[i], given = weights[i], weight = weighted ? given : deviation;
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
      add_terms(p, row * p->sizes.channels + start, count, p->centre + start, sums, products);
    for (int64_t i = 0; i < count; i++) {
      p->sums[start + i] = sums[i] / p->divisor;
      p->products[start + i] = products[i] / p->divisor;
    }
  }
}

/* A quad is four doubles, so that the partial sums stay in registers and their order is the same on every
 * machine. */
typedef double quad __attribute__((vector_size(4 * sizeof(double))));
#define QUAD_AT(x) ((quad){(x)[0], (x)[1], (x)[2], (x)[3]})

__attribute__((always_inline)) static inline void add_plane(const T *x, const T *weights, int64_t count,
                                                            double centre, double *sum, double *product) {
  enum { QUADS = LK_LANES / 4 };
  quad sums[QUADS] = {0}, products[QUADS] = {0};
  int64_t i = 0;
  for (; i + LK_LANES <= count; i += LK_LANES) {
#pragma GCC unroll 4
    for (int64_t part = 0; part < QUADS; part++) {
      quad deviation = QUAD_AT(x + i + 4 * part) - centre,
           weight = weights ? QUAD_AT(weights + i + 4 * part) : deviation;
      sums[part] += weight;
      products[part] += weight * deviation;
    }
  }
  sums[0] = (sums[0] + sums[1]) + (sums[2] + sums[3]);
  products[0] = (products[0] + products[1]) + (products[2] + products[3]);
  double total = (sums[0][0] + sums[0][1]) + (sums[0][2] + sums[0][3]);
  double product_total = (products[0][0] + products[0][1]) + (products[0][2] + products[0][3]);
  for (; i < count; i++) {
    double deviation = x[i] - centre, weight = weights ? weights[i] : deviation;
    total += weight;
    product_total += weight * deviation;
  }
  *sum += total;
  *product += product_total;
}

/* Planes are read in the order in which they lie. */
LK_VECTORISED static void sum_planes(const void *context, int64_t first, int64_t end) {
  const sums_arguments *p = context;
  int64_t inner = p->sizes.inner;
  for (int64_t channel = first; channel < end; channel++) p->sums[channel] = p->products[channel] = 0;
  for (int64_t row = 0; row < p->sizes.outer; row++) {
    for (int64_t channel = first; channel < end; channel++) {
      int64_t at = (row * p->sizes.channels + channel) * inner;
      const T *x = (const T *)p->input + at;
      if (p->weights)
        add_plane(x, (const T *)p->weights + at, inner, p->centre[channel], &p->sums[channel],
                  &p->products[channel]);
      else
        add_plane(x, NULL, inner, p->centre[channel], &p->sums[channel], &p->products[channel]);
    }
  }
  for (int64_t channel = first; channel < end; channel++) {
    p->sums[channel] /= p->divisor;
    p->products[channel] /= p->divisor;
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

LK_VECTORISED static void map_rows(const void *context, int64_t first, int64_t end) {
  const affine_arguments p = *(const affine_arguments *)context;
  for (int64_t row = first; row < end; row++) {
    const T *x = (const T *)p.input + row * p.sizes.channels;
    T *y = (T *)p.output + row * p.sizes.channels;
#pragma omp simd
    for (int64_t i = 0; i < p.sizes.channels; i++) {
      T value = (T)((x[i] - p.centre[i]) * p.scale[i] + p.shift[i]);
      y[i] = p.accumulate ? y[i] + value : value;
    }
  }
}

/* The centre is held in two parts, so that a channel far from zero keeps its precision without leaving T. */
LK_VECTORISED static void map_planes(const void *context, int64_t first, int64_t end) {
  const affine_arguments p = *(const affine_arguments *)context;
  for (int64_t plane = first; plane < end; plane++) {
    int64_t channel = plane % p.sizes.channels;
    const T *x = (const T *)p.input + plane * p.sizes.inner;
    T *y = (T *)p.output + plane * p.sizes.inner;
    T centre = (T)p.centre[channel], remainder = isfinite(centre) ? (T)(p.centre[channel] - centre) : 0;
    T scale = (T)p.scale[channel], shift = (T)p.shift[channel];
    if (p.accumulate) {
#pragma omp simd
      for (int64_t i = 0; i < p.sizes.inner; i++) y[i] += (x[i] - centre - remainder) * scale + shift;
    } else {
#pragma omp simd
      for (int64_t i = 0; i < p.sizes.inner; i++) y[i] = (x[i] - centre - remainder) * scale + shift;
    }
  }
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
