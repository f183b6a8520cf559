/* A pack is the neighbouring elements that one thread moves with 128-bit instructions. Eight float32 take two
 * of them, so that the same pack takes one when it is stored as bfloat16. */
#pragma once

#include "backends/cuda/kernels/element.cuh"

#include <cuda_bf16.h>

namespace lk {

constexpr int pack_alignment = 16;

template <typename T, int count = std::is_same_v<T, float> ? 8 : pack_alignment / sizeof(T)>
struct alignas(pack_alignment) Pack {
  static constexpr int lanes = count;
  T lane[lanes];
};

template <typename T, typename Visit> __device__ void each_lane(Visit visit) {
#pragma unroll
  for (int lane = 0; lane < Pack<T>::lanes; lane++) visit(lane);
}

/* Makes the pack of value(0), value(1)... */
template <typename T, typename Value> __device__ Pack<T> pack_of(Value value) {
  Pack<T> pack;
  each_lane<T>([&](int lane) { pack.lane[lane] = value(lane); });
  return pack;
}

template <typename T> __device__ Pack<T> operator+(const Pack<T> &a, const Pack<T> &b) {
  return pack_of<T>([&](int lane) { return a.lane[lane] + b.lane[lane]; });
}

template <typename T> __device__ Pack<T> operator*(const Pack<T> &a, const Pack<T> &b) {
  return pack_of<T>([&](int lane) { return a.lane[lane] * b.lane[lane]; });
}

template <typename T, typename Value> __device__ T sum_of_lanes(Value value) {
  T sum = 0;
  each_lane<T>([&](int lane) { sum += value(lane); });
  return sum;
}

/* Puts two bfloat16 in a word, with the first in the low half. */
__device__ inline uint32_t bfloat16_pair(float first, float second) {
  __nv_bfloat162_raw pair = __floats2bfloat162_rn(first, second);
  return (uint32_t)pair.y << 16 | pair.x;
}

__device__ inline float half_of_pair(uint32_t pair, int half) {
  return lk_float_from_bits(half ? pair & 0xFFFF0000U : pair << 16);
}

/* This class presents dense elements as T. Under float32 they may be bfloat16, which one kernel then serves
 * as well. */
template <typename T> class Elements {
public:
  __host__ __device__ Elements(const void *data, lk_dtype dtype = dtype_of<T>)
      : data_((char *)data), dtype_(dtype) {}

  static bool can_be(lk_dtype dtype) { return dtype == dtype_of<T> || Elements(nullptr, dtype).is_narrow(); }

  __device__ Elements operator+(int64_t count) const {
    return {data_ + count * (is_narrow() ? 2 : (int64_t)sizeof(T)), dtype_};
  }

  __device__ T operator[](int64_t i) const {
    return is_narrow() ? (T)lk_bfloat16_to_float(((const uint16_t *)data_)[i]) : ((const T *)data_)[i];
  }

  /* These two need a whole, aligned pack. */
  __device__ Pack<T> load() const {
    if (!is_narrow()) return *(const Pack<T> *)data_;
    Pack<uint32_t> pairs = *(const Pack<uint32_t> *)data_;
    return pack_of<T>([&](int lane) { return (T)half_of_pair(pairs.lane[lane / 2], lane % 2); });
  }

  __device__ void store(const Pack<T> &pack) const {
    if (!is_narrow())
      *(Pack<T> *)data_ = pack;
    else if constexpr (may_be_narrow)
      *(Pack<uint32_t> *)data_ =
          pack_of<uint32_t>([&](int i) { return bfloat16_pair(pack.lane[2 * i], pack.lane[2 * i + 1]); });
  }

  /* Loads the pack from `first` of `count` elements, with `filler` past their end. */
  __device__ Pack<T> load(int64_t first, int64_t count, T filler = 0) const {
    Elements from = *this + first;
    if (from.has_pack(count - first)) return from.load();
    return pack_of<T>([&](int lane) { return lane < count - first ? from[lane] : filler; });
  }

  __device__ void store(int64_t first, int64_t count, const Pack<T> &pack) const {
    Elements to = *this + first;
    if (to.has_pack(count - first)) return to.store(pack);
    each_lane<T>([&](int lane) {
      if (lane < count - first) to.set(lane, pack.lane[lane]);
    });
  }

private:
  static constexpr bool may_be_narrow = std::is_same_v<T, float>;

  __host__ __device__ bool is_narrow() const { return may_be_narrow && dtype_ == LK_BFLOAT16; }

  __device__ bool has_pack(int64_t count) const {
    return count >= Pack<T>::lanes && (uintptr_t)data_ % pack_alignment == 0;
  }

  __device__ void set(int i, T value) const {
    if (is_narrow())
      ((uint16_t *)data_)[i] = (uint16_t)bfloat16_pair((float)value, 0);
    else
      ((T *)data_)[i] = value;
  }

  char *data_;
  lk_dtype dtype_;
};

} // namespace lk

/* Registers function<T>(device, dtype, arguments) for the dtypes that Elements<T> can be. */
#define LK_CUDA_PACKED_KERNEL(name, function)                                   \
  LK_KERNEL(name, LK_BFLOAT16, (lk::with_dtype<function<float>, LK_BFLOAT16>)); \
  LK_KERNEL(name, LK_FLOAT32, (lk::with_dtype<function<float>, LK_FLOAT32>));   \
  LK_KERNEL(name, LK_FLOAT64, (lk::with_dtype<function<double>, LK_FLOAT64>))
