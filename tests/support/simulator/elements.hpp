/* Elements of the floating-point types that NVIDIA's libraries take. */
#pragma once

#include "tensor/convert.h"

#include <cmath>
#include <cstddef>
#include <library_types.h>

namespace sim {

inline size_t size_of(cudaDataType type) { return type == CUDA_R_64F ? 8 : type == CUDA_R_32F ? 4 : 2; }

inline double load(cudaDataType type, const void *data, int64_t i) {
  if (type == CUDA_R_64F) return ((const double *)data)[i];
  if (type == CUDA_R_32F) return ((const float *)data)[i];
  uint16_t bits = ((const uint16_t *)data)[i];
  return type == CUDA_R_16F ? lk_float16_to_float(bits) : lk_bfloat16_to_float(bits);
}

/* TF32 keeps 10 bits of float32's fraction. It rounds to the nearest, and ties away from zero. */
inline double to_tf32(double value) {
  int exponent = 0;
  double fraction = std::frexp(value, &exponent);
  return std::ldexp(std::round(std::ldexp(fraction, 11)), exponent - 11);
}

inline void store(cudaDataType type, void *data, int64_t i, double value) {
  if (type == CUDA_R_64F)
    ((double *)data)[i] = value;
  else if (type == CUDA_R_32F)
    ((float *)data)[i] = (float)value;
  else if (type == CUDA_R_16F)
    ((uint16_t *)data)[i] = lk_float16_from_float((float)value);
  else
    ((uint16_t *)data)[i] = lk_bfloat16_from_float((float)value);
}

} // namespace sim
