/* Include this in a file that the build compiles once for each dtype. T is the element type, and LK_ELEMENT
 * is its dtype. */
#pragma once

#include "backends/cpu/cpu.h"

#include <math.h>

#if defined(LK_ELEMENT_FLOAT32)
typedef float T;
#define LK_ELEMENT LK_FLOAT32
#elif defined(LK_ELEMENT_FLOAT64)
typedef double T;
#define LK_ELEMENT LK_FLOAT64
#else
typedef int64_t T;
#define LK_ELEMENT LK_INT64
#endif

/* Sums are kept in this type, so that their error does not grow with their length. */
#ifdef LK_ELEMENT_INT64
typedef int64_t Wide;
#else
typedef double Wide;
#endif

/* glibc has vector forms of these in libmvec, but declares them only under -ffast-math. */
#ifdef LK_HAVE_LIBMVEC
#define LK_VECTOR_MATHS(name, ...)                                               \
  __attribute__((simd("notinbranch"))) double name(double __VA_OPT__(, double)); \
  __attribute__((simd("notinbranch"))) float name##f(float __VA_OPT__(, float))
LK_VECTOR_MATHS(exp);
LK_VECTOR_MATHS(log);
LK_VECTOR_MATHS(tanh);
LK_VECTOR_MATHS(erf);
LK_VECTOR_MATHS(sin);
LK_VECTOR_MATHS(cos);
LK_VECTOR_MATHS(expm1);
LK_VECTOR_MATHS(log1p);
LK_VECTOR_MATHS(log2);
LK_VECTOR_MATHS(log10);
LK_VECTOR_MATHS(tan);
LK_VECTOR_MATHS(asin);
LK_VECTOR_MATHS(acos);
LK_VECTOR_MATHS(atan);
LK_VECTOR_MATHS(sinh);
LK_VECTOR_MATHS(cosh);
LK_VECTOR_MATHS(pow, binary);
#endif

#include <tgmath.h>

#define LK_CPU_KERNEL(name, function) LK_KERNEL(name, LK_ELEMENT, function)

/* Reductions keep this many independent partial results, which fixes their order whatever the
 * vector width. */
enum { LK_LANES = 16 };

static inline Wide lk_cpu_sum(const T *values, int64_t count) {
  Wide lanes[LK_LANES] = {0}, total = 0;
  int64_t whole = count - count % LK_LANES;
  for (int64_t i = 0; i < whole; i += LK_LANES) {
#pragma omp simd
    for (int lane = 0; lane < LK_LANES; lane++) lanes[lane] += values[i + lane];
  }
  for (int lane = 0; lane < LK_LANES && whole > 0; lane++) total += lanes[lane];
  for (int64_t i = whole; i < count; i++) total += values[i];
  return total;
}
