/* This file makes a kernel for every formula and derivative. */
#include "backends/cpu/numeric/map.h"
#include "kernels/formulas/support.h"

#define READ_1 first[i]
#define READ_2 READ_1, second[i]
#define READ_3 READ_2, third[i]
#define READ_4 READ_3, fourth[i]

#define KERNEL(label, id, operands, value)                                                                  \
  static inline T id##_formula LK_TYPED_PARAMETERS operands { return (T)(value); }                          \
  LK_VECTORISED static void id##_loop(T *out, const T *const *in, int64_t count) {                          \
    const T *first = in[0], *second = in[1], *third = in[2], *fourth = in[3];                               \
    (void)second, (void)third, (void)fourth;                                                                \
    _Pragma("omp simd") for (int64_t i = 0; i < count; i++) out[i] =                                        \
        id##_formula(LK_JOIN(READ_, LK_COUNT_ARGUMENTS operands));                                          \
  }                                                                                                         \
  static lk_status id##_kernel(lk_device *device, const void *loop) { return lk_cpu_map(loop, id##_loop); } \
  LK_CPU_KERNEL(label, id##_kernel);

#ifdef LK_ELEMENT_INT64
#define FLOATING(...)
#else
#define FLOATING KERNEL
#endif
#define NUMERIC KERNEL
#define PREDICATE KERNEL
#define MASKED KERNEL

#pragma GCC diagnostic ignored "-Wunused-parameter"
#define LK_FORMULA(name, kind, inputs, value, help) kind(#name, map_##name, inputs, value)
#define LK_DERIVATIVE(name, input, operands, value) \
  FLOATING(#name "." #input, map_##name##_##input, operands, value)
#include "kernels/formulas/all.def"
