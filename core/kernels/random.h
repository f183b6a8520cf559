#pragma once

#include "base/random.h"

/* Each kernel fills `count` dense elements, with the formula of its name below. Element i of "uniform",
 * "normal" and "integers" is made from `bits`, half i % 2 of block i / 2, whatever the dtype. "keep_mask" is
 * registered for bool, and element i is made from word i % 4 of block i / 4. */
typedef struct lk_random_arguments {
  lk_random stream;
  int64_t count;
  void *output;
  double shift, scale; /* "uniform" and "normal" give shift + scale * formula, computed in T */
  int precision;       /* "uniform": significant bits, so that rounding to 16 bits cannot reach 1 */
  int64_t low;         /* "integers" */
  uint64_t span;
  uint32_t threshold; /* "keep_mask" */
} lk_random_arguments;

/* T is float or double, and the maths functions are type-generic. */
#define LK_RANDOM_UNIFORM(bits, precision)                                                  \
  (sizeof(T) == 4 ? (T)(int32_t)((bits) >> (64 - (precision))) / (T)(1 << ((precision)&31)) \
                  : (T)(int64_t)((bits) >> 11) * (T)0x1p-53)
/* This is box and Muller's transform. */
#define LK_RANDOM_NORMAL(bits)                                             \
  (sqrt((T)-2 * log(((T)(int32_t)((bits) >> 33) + (T)0.5) * (T)0x1p-31)) * \
   cos((T)(int32_t)(uint32_t)(bits) * (T)(6.28318530717958647692 * 0x1p-32)))
#define LK_RANDOM_INTEGER(bits, low, span) ((int64_t)((uint64_t)(low) + (bits) % (span)))
#define LK_RANDOM_KEEPS(word, threshold) ((word) >= (threshold))
