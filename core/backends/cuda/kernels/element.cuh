/* These functions find a single element in a loop, and convert it between any dtype and the type T of the
 * computation. */
#pragma once

#include "tensor/convert.h"
#include "tensor/loop.h"

#include <type_traits>

namespace lk {

template <typename T>
constexpr lk_dtype dtype_of = std::is_integral_v<T> ? LK_INT64
                              : sizeof(T) == 4      ? LK_FLOAT32
                                                    : LK_FLOAT64;

/* Sums are kept in this type, so that their error does not grow with their length. */
template <typename T> using Wide = std::conditional_t<std::is_integral_v<T>, int64_t, double>;

template <typename To, typename From> __device__ To convert(From value) {
  if constexpr (std::is_integral_v<To> && !std::is_integral_v<From>)
    return (To)lk_int64_from_real(value);
  else
    return (To)value;
}

template <typename T> __device__ T read_element(const char *at, lk_dtype dtype) {
  switch (dtype) {
  case LK_BOOL: return (T)(*(const uint8_t *)at != 0);
  case LK_UINT8: return (T)(*(const uint8_t *)at);
  case LK_INT32: return (T)(*(const int32_t *)at);
  case LK_INT64: return (T)(*(const int64_t *)at);
  case LK_FLOAT16: return convert<T>(lk_float16_to_float(*(const uint16_t *)at));
  case LK_BFLOAT16: return convert<T>(lk_bfloat16_to_float(*(const uint16_t *)at));
  case LK_FLOAT32: return convert<T>(*(const float *)at);
  default: return convert<T>(*(const double *)at);
  }
}

template <typename T> __device__ void write_element(char *at, lk_dtype dtype, T value) {
  switch (dtype) {
  case LK_BOOL: *(uint8_t *)at = value != 0; break;
  case LK_UINT8: *(uint8_t *)at = convert<uint8_t>(value); break;
  case LK_INT32: *(int32_t *)at = convert<int32_t>(value); break;
  case LK_INT64: *(int64_t *)at = convert<int64_t>(value); break;
  case LK_FLOAT16: *(uint16_t *)at = lk_float16_from_float((float)value); break;
  case LK_BFLOAT16: *(uint16_t *)at = lk_bfloat16_from_float((float)value); break;
  case LK_FLOAT32: *(float *)at = (float)value; break;
  default: *(double *)at = (double)value;
  }
}

/* Copies the bits of an element of `size` bytes. */
__device__ inline void move_element(char *to, const char *from, int size) {
  switch (size) {
  case 1: *to = *from; break;
  case 2: *(uint16_t *)to = *(const uint16_t *)from; break;
  case 4: *(uint32_t *)to = *(const uint32_t *)from; break;
  default: *(uint64_t *)to = *(const uint64_t *)from;
  }
}

/* Returns the address of an operand's element, by its position in the loop. An Index of 32 bits, where that
 * can count the elements, divides in fewer registers. */
template <typename Index> __device__ char *locate(const lk_loop &loop, int operand, Index position) {
  const int64_t *stride = loop.operand[operand].stride;
  char *at = loop.operand[operand].data;
#pragma unroll 1
  for (int dim = 0; dim < loop.ndim - 1; dim++) {
    Index size = (Index)loop.size[dim], outer = position / size;
    at += (position - outer * size) * stride[dim];
    position = outer;
  }
  return at + position * stride[loop.ndim - 1];
}

inline bool is_contiguous(const lk_loop &loop, int operand) {
  int64_t expected = lk_dtype_size(loop.operand[operand].dtype);
  for (int dim = 0; dim < loop.ndim; expected *= loop.size[dim++]) {
    if (loop.operand[operand].stride[dim] != expected) return false;
  }
  return true;
}

} // namespace lk
