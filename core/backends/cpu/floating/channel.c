/* Loops run along `inner` or, where that is 1, along the channels. */
#include "kernels/channel.h"
#include "backends/cpu/element.h"

typedef lk_channel_sums_arguments sums_arguments;
typedef lk_channel_affine_arguments affine_arguments;

enum { BLOCK = 256 };

/* Adds `count` neighbouring elements, each to a total of its own. */
static inline void add_terms(const sums_arguments *p, int64_t at, int64_t count, const double *centre,
                             double *sums, double *products) {
  bool weighted = p->of_gradient;
  const T *x = (const T *)p->input + at, *weights = weighted ? (const T *)p->grad + at : x;
#pragma omp simd
  for (int64_t i = 0; i < count; i++) {
    double deviation = x[i] - centre[i], given = weights[i], weight = weighted ? given : deviation;
    sums[i] += weight;
    products[i] += weight * deviation;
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

/* Channels are taken in blocks, whose totals fit on the stack. Within one, memory is read in order. */
LK_VECTORISED static void sum_channels(const void *context, int64_t first, int64_t end) {
  const sums_arguments *p = context;
  int64_t inner = p->sizes.inner;
  for (int64_t start = first; start < end; start += BLOCK) {
    int64_t count = LK_MIN(BLOCK, end - start);
    double centres[BLOCK], sums[BLOCK] = {0}, products[BLOCK] = {0};
    for (int64_t i = 0; i < count; i++) centres[i] = lk_channel_sums_centre(p, LK_ELEMENT, start + i);
    for (int64_t row = 0; row < p->sizes.outer; row++) {
      int64_t at = (row * p->sizes.channels + start) * inner;
      if (inner == 1) add_terms(p, at, count, centres, sums, products);
      for (int64_t i = 0; inner > 1 && i < count; i++, at += inner) {
        if (p->of_gradient)
          add_plane((const T *)p->input + at, (const T *)p->grad + at, inner, centres[i], &sums[i],
                    &products[i]);
        else
          add_plane((const T *)p->input + at, NULL, inner, centres[i], &sums[i], &products[i]);
      }
    }
    for (int64_t i = 0; i < count; i++)
      lk_channel_sums_finish(p, LK_ELEMENT, start + i, sums[i], products[i]);
  }
}

static int64_t cost_of(lk_channel_sizes sizes) { return sizes.outer * sizes.channels * sizes.inner; }

static lk_status channel_sums(lk_device *device, const void *arguments) {
  (void)device;
  const sums_arguments *p = arguments;
  lk_cpu_parallel(p->sizes.channels, cost_of(p->sizes), sum_channels, p);
  return LK_OK;
}
LK_CPU_KERNEL("channel_sums", channel_sums);

#ifdef LK_ELEMENT_FLOAT64
static lk_status batch_norm_factors(lk_device *device, const void *arguments) {
  (void)device;
  const lk_batch_norm_arguments *p = arguments;
  for (int64_t channel = 0; channel < p->channels; channel++) lk_batch_norm_write_factors(p, channel);
  return LK_OK;
}
LK_CPU_KERNEL("batch_norm_factors", batch_norm_factors);
#endif

/* Maps `count` neighbouring elements. `step` is 1 if each has a line of its own, and 0 if they share one. */
__attribute__((always_inline)) static inline void map_run(const affine_arguments *p, int64_t at,
                                                          int64_t count, const int step, const T *centre,
                                                          const T *scale, const T *shift, const T *gain) {
  const T *x = (const T *)p->input + at;
  T *y = (T *)p->output + at;
  if (p->addend) {
    const T *addend = (const T *)p->addend + at;
#pragma omp simd
    for (int64_t i = 0; i < count; i++)
      y[i] = (x[i] - centre[i * step]) * scale[i * step] + shift[i * step] + addend[i] * gain[i * step];
  } else {
#pragma omp simd
    for (int64_t i = 0; i < count; i++) y[i] = (x[i] - centre[i * step]) * scale[i * step] + shift[i * step];
  }
}

static inline void find_line(const affine_arguments *p, int64_t channel, T *centre, T *scale, T *shift,
                             T *gain) {
  lk_channel_line line = lk_channel_line_of(p, channel, lk_dtype_size(LK_ELEMENT) == 4);
  *centre = (T)line.centre, *scale = (T)line.scale, *shift = (T)line.shift, *gain = (T)line.gain;
}

LK_VECTORISED static void map_rows(const void *context, int64_t first, int64_t end) {
  const affine_arguments p = *(const affine_arguments *)context;
  for (int64_t start = 0; start < p.sizes.channels; start += BLOCK) {
    int64_t count = LK_MIN(BLOCK, p.sizes.channels - start);
    T centre[BLOCK], scale[BLOCK], shift[BLOCK], gain[BLOCK];
    for (int64_t i = 0; i < count; i++) find_line(&p, start + i, &centre[i], &scale[i], &shift[i], &gain[i]);
    for (int64_t row = first; row < end; row++)
      map_run(&p, row * p.sizes.channels + start, count, 1, centre, scale, shift, gain);
  }
}

LK_VECTORISED static void map_planes(const void *context, int64_t first, int64_t end) {
  const affine_arguments p = *(const affine_arguments *)context;
  for (int64_t plane = first; plane < end; plane++) {
    T centre, scale, shift, gain;
    find_line(&p, plane % p.sizes.channels, &centre, &scale, &shift, &gain);
    map_run(&p, plane * p.sizes.inner, p.sizes.inner, 0, &centre, &scale, &shift, &gain);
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
