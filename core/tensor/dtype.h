/* A dtype is the type of a tensor's elements, and a scalar is one number that is passed by value. */
#pragma once

#include "base/status.h"

#include <stdbool.h>
#include <stddef.h>
#include <stdint.h>

LK_BEGIN_C

/* These are in order of promotion. */
#define LK_DTYPES(X)            \
  X(LK_BOOL, "bool", 1)         \
  X(LK_UINT8, "uint8", 1)       \
  X(LK_INT32, "int32", 4)       \
  X(LK_INT64, "int64", 8)       \
  X(LK_FLOAT16, "float16", 2)   \
  X(LK_BFLOAT16, "bfloat16", 2) \
  X(LK_FLOAT32, "float32", 4)   \
  X(LK_FLOAT64, "float64", 8)

#define LK_DTYPE_ENUMERATOR(dtype, name, size) dtype,
typedef enum lk_dtype { LK_DTYPES(LK_DTYPE_ENUMERATOR) LK_DTYPE_COUNT } lk_dtype;

const char *lk_dtype_name(lk_dtype dtype);
lk_status lk_dtype_parse(const char *name, lk_dtype *out);
lk_dtype lk_dtype_promote(lk_dtype a, lk_dtype b);

#define LK_DTYPE_SIZE(dtype, name, size) size,
static inline int64_t lk_dtype_size(lk_dtype dtype) {
  static const int64_t sizes[] = {LK_DTYPES(LK_DTYPE_SIZE)};
  return sizes[dtype];
}

static inline bool lk_dtype_is_floating(lk_dtype dtype) { return dtype >= LK_FLOAT16; }

/* Returns 0 for bool, 1 for integers, 2 for floating point. */
static inline int lk_dtype_category(lk_dtype dtype) {
  return (dtype != LK_BOOL) + lk_dtype_is_floating(dtype);
}

/* Arithmetic runs in int64, float32 or float64; the other dtypes are widened to one of these. */
static inline lk_dtype lk_dtype_widened(lk_dtype dtype) {
  if (!lk_dtype_is_floating(dtype)) return LK_INT64;
  return dtype == LK_FLOAT64 ? LK_FLOAT64 : LK_FLOAT32;
}

typedef struct lk_scalar {
  lk_dtype dtype; /* LK_FLOAT64 holds `real`; LK_INT64 and LK_BOOL hold `integer` */
  union {
    int64_t integer;
    double real;
  } as;
} lk_scalar;

lk_scalar lk_scalar_bool(bool value);
lk_scalar lk_scalar_integer(int64_t value);
lk_scalar lk_scalar_real(double value);
double lk_scalar_to_real(lk_scalar value);

/* These load and store one element in host memory. Storing rounds, but refuses a number that an integer dtype
 * cannot hold. */
lk_scalar lk_scalar_load(lk_dtype dtype, const void *element);
lk_status lk_scalar_store(lk_scalar value, lk_dtype dtype, void *element);
/* Gives the value that would be read back after storing. */
lk_status lk_scalar_convert(lk_scalar value, lk_dtype dtype, lk_scalar *out);

LK_END_C
