/* Kernel "scale_bucket" multiplies dense elements by a factor, in place. In the same pass it does the work of
 * "find_nonfinite" (kernels/digest.h) on the values that it reads. Only GPUs have it, for float32 and
 * float64: the CPU's transports divide as they sum. */
#pragma once

#include <stdint.h>

typedef struct lk_scale_bucket_arguments {
  void *data;
  int64_t count;
  double factor;
  int margin;      /* A number counts as not finite too if doubling it this many times would overflow. */
  uint32_t *found; /* Unless it is NULL, this is set to 1 if any number counts. */
} lk_scale_bucket_arguments;
