/* A team holds a whole row in registers, so that it reads the row once and has all its loads in flight
 * together. That is for float32 and bfloat16 rows which divide into aligned packs, of which each member holds
 * a few. */
#pragma once

#include "backends/cuda/kernels/rows.cuh"

#include <initializer_list>

namespace lk {

constexpr int most_held = 4;

inline bool can_hold(int64_t columns, std::initializer_list<const void *> operands) {
  uintptr_t addresses = 0;
  for (const void *data : operands) addresses |= (uintptr_t)data;
  constexpr int lanes = Pack<float>::lanes;
  return addresses % pack_alignment == 0 && columns % lanes == 0 &&
         columns <= most_held * block_threads * lanes;
}

/* Returns whether a kernel that holds one pack fewer will do. */
inline bool holds_fewer(Teams teams, int64_t columns) {
  return columns <= (most_held - 1) * teams.size * Pack<float>::lanes;
}

/* Slots are the packs of a row that one member holds. */
template <int held> struct Slots {
  static constexpr int lanes = Pack<float>::lanes;
  int first, step, count;

  __device__ Slots(Teams teams, int64_t columns)
      : first(teams.member() * lanes), step(teams.size * lanes), count((int)columns) {}

  /* Calls visit(slot, column). */
  template <typename Visit> __device__ __forceinline__ void each(Visit visit) const {
#pragma unroll
    for (int slot = 0; slot < held; slot++) {
      if (first + slot * step < count) visit(slot, first + slot * step);
    }
  }
};

/* These are a member's packs as they lie in memory. Widening one would wait for it, so that is left until it
 * is used. */
template <int held> class Fetched {
public:
  __device__ __forceinline__ void fetch(const Slots<held> &slots, const void *data, lk_dtype dtype,
                                        int64_t row_start) {
    is_narrow_ = dtype == LK_BFLOAT16;
    slots.each([&](int slot, int column) {
      const auto *at =
          (const Pack<uint32_t> *)((const char *)data + (row_start + column) * (is_narrow_ ? 2 : 4));
      low_[slot] = at[0];
      if (!is_narrow_) high_[slot] = at[1];
    });
  }

  __device__ __forceinline__ Pack<float> operator[](int slot) const {
    if (is_narrow_)
      return pack_of<float>([&](int lane) { return half_of_pair(low_[slot].lane[lane / 2], lane % 2); });
    return pack_of<float>(
        [&](int lane) { return lk_float_from_bits((lane < 4 ? low_ : high_)[slot].lane[lane % 4]); });
  }

private:
  Pack<uint32_t> low_[held] = {}, high_[held] = {}; /* left unset, they would stay alive from row to row */
  bool is_narrow_;
};

/* These are two sums that a team takes together. */
struct SumPair {
  float first, second;

  __device__ SumPair operator+(SumPair other) const { return {first + other.first, second + other.second}; }
};

} // namespace lk
