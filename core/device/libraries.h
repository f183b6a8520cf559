/* A GPU's products and convolutions go through NVIDIA's libraries. This header holds what a script may ask of
 * those, and what it may learn of them. Both belong to the process, and neither needs a GPU. */
#pragma once

#include "base/status.h"

#include <stdint.h>

LK_BEGIN_C

typedef enum lk_library { LK_LIBRARY_BLAS, LK_LIBRARY_DNN, LK_LIBRARY_COUNT } lk_library;

/* These are PyTorch's three levels for float32. Both of the lower ones round the factors to TF32, which keeps
 * 10 bits of the fraction, and sum in float32. */
typedef enum lk_precision { LK_PRECISION_HIGHEST, LK_PRECISION_HIGH, LK_PRECISION_MEDIUM } lk_precision;

typedef struct lk_precisions {
  lk_precision of[LK_LIBRARY_COUNT];
} lk_precisions;

/* These count the calls that a library did not take as they were. */
typedef struct lk_fallbacks {
  int64_t retried; /* It took them in another form. */
  int64_t plain;   /* A plain kernel took them. */
} lk_fallbacks;

/* Ops and scripts use this through capture/precision.h, so that a capture knows of it. */
extern lk_precisions lk_library_precisions;
extern lk_fallbacks lk_library_fallbacks[LK_LIBRARY_COUNT];

LK_END_C
