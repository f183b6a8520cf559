/* This file makes a kernel for every formula and derivative. */
#include "backends/cuda/kernels/map.cuh"
#include "kernels/formulas/support.h"

#define KERNEL(registration, label, Formula, operands, value)                                           \
  struct Formula {                                                                                      \
    static constexpr int arity = LK_COUNT_ARGUMENTS operands;                                           \
    template <typename T> static __device__ T apply LK_TYPED_PARAMETERS operands { return (T)(value); } \
  };                                                                                                    \
  registration(label, Map<Formula>::run);

#define FLOATING LK_CUDA_FLOATING_KERNEL
#define NUMERIC LK_CUDA_NUMERIC_KERNEL
#define PREDICATE LK_CUDA_NUMERIC_KERNEL
#define MASKED LK_CUDA_NUMERIC_KERNEL

#define LK_FORMULA(name, kind, inputs, value, help) KERNEL(kind, #name, map_##name, inputs, value)
#define LK_DERIVATIVE(name, input, operands, value) \
  KERNEL(FLOATING, #name "." #input, map_##name##_##input, operands, value)

namespace lk {
#include "kernels/formulas/all.def"
} // namespace lk
