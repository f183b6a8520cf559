/* These kernels work on each channel of a dense [outer, channels, inner]. With channels last, `inner` is 1.
 * `channels` and `inner` are never 0. Each `double *` has one entry for each channel, or rows of them. */
#pragma once

#include "kernels/batch_norm.h"

typedef struct lk_channel_sizes {
  int64_t outer, channels, inner;
} lk_channel_sizes;

/* Kernel "channel_sums" adds up w and w * d in float64, where d = input - centre. `outer` may be 0.
 *
 * For moments, w is d and the centre is the channel's first value, so that a large mean cancels no digits.
 * The kernel writes the first `rows` rows of a summary, and goes on to `then` if that has factors. For a
 * gradient, w is `grad`, and the sums go on to `gradients`. */
typedef struct lk_channel_sums_arguments {
  lk_channel_sizes sizes;
  const void *input;
  bool of_gradient;

  double *summary;
  int rows;
  lk_batch_norm_arguments then;

  const void *grad;
  const double *centre;
  lk_batch_norm_gradients gradients;
} lk_channel_sums_arguments;

LK_SHARED double lk_channel_sums_centre(const lk_channel_sums_arguments *p, lk_dtype dtype, int64_t channel) {
  if (p->of_gradient) return p->centre[channel];
  lk_vector input = {(void *)p->input, dtype};
  double first = p->sizes.outer > 0 ? lk_vector_read(input, channel * p->sizes.inner, 0) : 0;
  return isfinite(first) ? first : 0;
}

LK_SHARED void lk_channel_sums_finish(const lk_channel_sums_arguments *p, lk_dtype dtype, int64_t channel,
                                      double sum, double product) {
  int64_t channels = p->sizes.channels;
  if (p->of_gradient) {
    lk_batch_norm_write_gradients(&p->gradients, channels, channel, sum, product);
    return;
  }
  double count = (double)(p->sizes.outer * p->sizes.inner), divisor = LK_MAX(count, 1);
  double offset = sum / divisor, variance = product / divisor - offset * offset;
  p->summary[LK_SUMMARY_MEAN * channels + channel] = lk_channel_sums_centre(p, dtype, channel) + offset;
  p->summary[LK_SUMMARY_VARIANCE * channels + channel] = variance < 0 ? 0 : variance;
  if (p->rows > LK_SUMMARY_COUNT) p->summary[LK_SUMMARY_COUNT * channels + channel] = count;
  if (p->then.factors) lk_batch_norm_write_factors(&p->then, channel);
}

/* Kernel "channel_affine" writes (input - centre) * scale * scale_by + shift * shift_by + addend * gain, and
 * `outer` is not 0. `centre`, `shift` and `addend` may be NULL. `output` may be `input` or `addend`. */
typedef struct lk_channel_affine_arguments {
  lk_channel_sizes sizes;
  const void *input, *addend;
  const double *centre, *scale, *shift, *gain;
  double scale_by, shift_by;
  void *output;
} lk_channel_affine_arguments;

typedef struct lk_channel_line {
  double centre, scale, shift, gain;
} lk_channel_line;

/* A kernel that computes in float32 rounds the centre. What that loses goes into the shift, so that a channel
 * far from zero keeps its precision. */
LK_SHARED lk_channel_line lk_channel_line_of(const lk_channel_affine_arguments *p, int64_t channel,
                                             bool in_float32) {
  double centre = p->centre ? p->centre[channel] : 0;
  lk_channel_line line = {in_float32 ? (float)centre : centre, p->scale[channel] * p->scale_by,
                          p->shift ? p->shift[channel] * p->shift_by : 0, p->addend ? p->gain[channel] : 0};
  if (line.centre != centre && isfinite(line.centre)) line.shift -= (centre - line.centre) * line.scale;
  return line;
}
