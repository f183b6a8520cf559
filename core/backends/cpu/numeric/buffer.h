/* These functions move runs of elements of any dtype into and out of T. Strides are in bytes. */
#pragma once

#include "backends/cpu/element.h"
#include "tensor/convert.h"

/* The dense case is a loop of its own, so that it is vectorised. */
#define LK_LOAD_EACH(type, value)                             \
  if (stride == sizeof(type)) {                               \
    _Pragma("omp simd") for (int64_t i = 0; i < count; i++) { \
      type x = ((const type *)from)[i];                       \
      to[i] = (value);                                        \
    }                                                         \
  } else {                                                    \
    for (int64_t i = 0; i < count; i++) {                     \
      type x = *(const type *)(from + i * stride);            \
      to[i] = (value);                                        \
    }                                                         \
  }                                                           \
  break

#define LK_STORE_EACH(type, value)                                                          \
  if (stride == sizeof(type)) {                                                             \
    _Pragma("omp simd") for (int64_t i = 0; i < count; i++)((type *)to)[i] = (type)(value); \
  } else {                                                                                  \
    for (int64_t i = 0; i < count; i++) *(type *)(to + i * stride) = (type)(value);         \
  }                                                                                         \
  break

#ifdef LK_ELEMENT_INT64
#define LK_FROM_REAL(x) lk_int64_from_real(x)
#define LK_TO_INTEGER(x) (x)
#else
#define LK_FROM_REAL(x) ((T)(x))
#define LK_TO_INTEGER(x) lk_int64_from_real(x)
#endif

LK_VECTORISED static void lk_cpu_load(T *to, const char *from, lk_dtype dtype, int64_t stride,
                                      int64_t count) {
  switch (dtype) {
  case LK_BOOL: LK_LOAD_EACH(uint8_t, (T)(x != 0));
  case LK_UINT8: LK_LOAD_EACH(uint8_t, (T)x);
  case LK_INT32: LK_LOAD_EACH(int32_t, (T)x);
  case LK_INT64: LK_LOAD_EACH(int64_t, (T)x);
  case LK_FLOAT16: LK_LOAD_EACH(uint16_t, LK_FROM_REAL(lk_float16_to_float(x)));
  case LK_BFLOAT16: LK_LOAD_EACH(uint16_t, LK_FROM_REAL(lk_bfloat16_to_float(x)));
  case LK_FLOAT32: LK_LOAD_EACH(float, LK_FROM_REAL(x));
  default: LK_LOAD_EACH(double, LK_FROM_REAL(x));
  }
}

LK_VECTORISED static void lk_cpu_store(char *to, lk_dtype dtype, int64_t stride, const T *from,
                                       int64_t count) {
  switch (dtype) {
  case LK_BOOL: LK_STORE_EACH(uint8_t, from[i] != 0);
  case LK_UINT8: LK_STORE_EACH(uint8_t, LK_TO_INTEGER(from[i]));
  case LK_INT32: LK_STORE_EACH(int32_t, LK_TO_INTEGER(from[i]));
  case LK_INT64: LK_STORE_EACH(int64_t, LK_TO_INTEGER(from[i]));
  case LK_FLOAT16: LK_STORE_EACH(uint16_t, lk_float16_from_float((float)from[i]));
  case LK_BFLOAT16: LK_STORE_EACH(uint16_t, lk_bfloat16_from_float((float)from[i]));
  case LK_FLOAT32: LK_STORE_EACH(float, from[i]);
  default: LK_STORE_EACH(double, from[i]);
  }
}
