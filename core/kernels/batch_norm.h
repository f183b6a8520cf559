/* This is the part of batch normalisation that works on a few numbers for each channel. Both back ends
 * compile it, and run it at the end of the kernel that sums the channel (channel.h), so that it costs no
 * launch.
 *
 * A summary describes one part of the batch, such as one rank's. It and the factors are float64 matrices with
 * a column for each channel. */
#pragma once

#include "tensor/convert.h"
#include "tensor/dtype.h"

#include <math.h>

enum { LK_SUMMARY_MEAN, LK_SUMMARY_VARIANCE, LK_SUMMARY_COUNT, LK_SUMMARY_ROWS };

/* The result is (x - mean) * scale + bias, where the scale is the weight times the inverse of the deviation.
 */
enum { LK_FACTOR_MEAN, LK_FACTOR_INVERSE, LK_FACTOR_WEIGHT, LK_FACTOR_SCALE, LK_FACTOR_BIAS, LK_FACTOR_ROWS };

/* A vector is dense and floating-point. Its data is NULL if there is none. */
typedef struct lk_vector {
  void *data;
  lk_dtype dtype;
} lk_vector;

LK_SHARED double lk_vector_read(lk_vector x, int64_t at, double if_absent) {
  if (!x.data) return if_absent;
  switch (x.dtype) {
  case LK_FLOAT16: return lk_float16_to_float(((const uint16_t *)x.data)[at]);
  case LK_BFLOAT16: return lk_bfloat16_to_float(((const uint16_t *)x.data)[at]);
  case LK_FLOAT32: return ((const float *)x.data)[at];
  default: return ((const double *)x.data)[at];
  }
}

LK_SHARED void lk_vector_write(lk_vector x, int64_t at, double value) {
  if (!x.data) return;
  switch (x.dtype) {
  case LK_FLOAT16: ((uint16_t *)x.data)[at] = lk_float16_from_float((float)value); break;
  case LK_BFLOAT16: ((uint16_t *)x.data)[at] = lk_bfloat16_from_float((float)value); break;
  case LK_FLOAT32: ((float *)x.data)[at] = (float)value; break;
  default: ((double *)x.data)[at] = value;
  }
}

typedef struct lk_summaries {
  const double *data; /* [parts, LK_SUMMARY_ROWS, channels] */
  int64_t parts;
} lk_summaries;

#define LK_SUMMARY_AT(part, row) (((part)*LK_SUMMARY_ROWS + LK_SUMMARY_##row) * channels + channel)
#define LK_FACTOR_AT(row) (LK_FACTOR_##row * channels + channel)

LK_SHARED double lk_summaries_count(lk_summaries all, int64_t channels, int64_t channel) {
  double count = 0;
  for (int64_t part = 0; part < all.parts; part++) count += all.data[LK_SUMMARY_AT(part, COUNT)];
  return count;
}

/* Kernel "batch_norm_factors" pools the summaries, moves the running statistics toward the result unless the
 * batch is empty, and writes the factors. With no summaries it takes the running statistics as they are. */
typedef struct lk_batch_norm_arguments {
  int64_t channels;
  lk_summaries summaries;
  lk_vector running_mean, running_var, weight, bias;
  double eps, momentum;
  const double *varying_momentum; /* Unless this is NULL, it points to the momentum. */
  int64_t *batches;               /* Unless this is NULL, it is raised by 1. */
  double *factors;
} lk_batch_norm_arguments;

LK_SHARED void lk_batch_norm_write_factors(const lk_batch_norm_arguments *p, int64_t channel) {
  int64_t channels = p->channels;
  double old_mean = lk_vector_read(p->running_mean, channel, 0),
         old_variance = lk_vector_read(p->running_var, channel, 0);
  const double *all = p->summaries.data;
  double count = lk_summaries_count(p->summaries, channels, channel);
  double mean = p->summaries.parts ? 0 : old_mean, variance = p->summaries.parts ? 0 : old_variance;
  for (int64_t part = 0; count > 0 && part < p->summaries.parts; part++)
    mean += all[LK_SUMMARY_AT(part, COUNT)] / count * all[LK_SUMMARY_AT(part, MEAN)];
  for (int64_t part = 0; count > 0 && part < p->summaries.parts; part++) {
    double apart = all[LK_SUMMARY_AT(part, MEAN)] - mean;
    variance +=
        all[LK_SUMMARY_AT(part, COUNT)] / count * (all[LK_SUMMARY_AT(part, VARIANCE)] + apart * apart);
  }
  if (count > 0) {
    double momentum = p->varying_momentum ? *p->varying_momentum : p->momentum;
    lk_vector_write(p->running_mean, channel, old_mean * (1 - momentum) + mean * momentum);
    lk_vector_write(p->running_var, channel,
                    old_variance * (1 - momentum) + variance * (count / (count - 1)) * momentum);
  }
  if (p->batches && channel == 0) ++*p->batches;
  double inverse = 1 / sqrt(variance + p->eps), weight = lk_vector_read(p->weight, channel, 1);
  p->factors[LK_FACTOR_AT(MEAN)] = mean;
  p->factors[LK_FACTOR_AT(INVERSE)] = inverse;
  p->factors[LK_FACTOR_AT(WEIGHT)] = weight;
  p->factors[LK_FACTOR_AT(SCALE)] = inverse * weight;
  p->factors[LK_FACTOR_AT(BIAS)] = lk_vector_read(p->bias, channel, 0);
}

/* These say where the gradients go. With no factors, the inverse of the deviation counts as 1. */
typedef struct lk_batch_norm_gradients {
  const double *factors;
  lk_summaries summaries; /* It has no parts if its gradient is not wanted. */
  double *of_summaries;
  lk_vector of_weight, of_bias;
  bool adds_to_weight, adds_to_bias;
} lk_batch_norm_gradients;

/* `sum` is that of the result's gradient, and `product` that of the gradient times (x - mean). */
LK_SHARED void lk_batch_norm_write_gradients(const lk_batch_norm_gradients *p, int64_t channels,
                                             int64_t channel, double sum, double product) {
  double inverse = p->factors ? p->factors[LK_FACTOR_AT(INVERSE)] : 1;
  lk_vector_write(p->of_weight, channel,
                  product * inverse + (p->adds_to_weight ? lk_vector_read(p->of_weight, channel, 0) : 0));
  lk_vector_write(p->of_bias, channel, sum + (p->adds_to_bias ? lk_vector_read(p->of_bias, channel, 0) : 0));
  if (!p->factors || p->summaries.parts == 0) return;
  double scale = p->factors[LK_FACTOR_AT(SCALE)], count = lk_summaries_count(p->summaries, channels, channel);
  double of_mean = -sum * scale, of_variance = -product * scale * inverse * inverse / 2;
  for (int64_t part = 0; part < p->summaries.parts; part++) {
    double share = p->summaries.data[LK_SUMMARY_AT(part, COUNT)] / LK_MAX(count, 1);
    double apart = p->summaries.data[LK_SUMMARY_AT(part, MEAN)] - p->factors[LK_FACTOR_AT(MEAN)];
    p->of_summaries[LK_SUMMARY_AT(part, MEAN)] = share * (of_mean + 2 * of_variance * apart);
    p->of_summaries[LK_SUMMARY_AT(part, VARIANCE)] = share * of_variance;
    p->of_summaries[LK_SUMMARY_AT(part, COUNT)] = 0;
  }
}

#undef LK_SUMMARY_AT
#undef LK_FACTOR_AT
