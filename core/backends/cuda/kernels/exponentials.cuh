/* Softmax and cross-entropy share this pass over a row. */
#pragma once

#include "backends/cuda/kernels/rows.cuh"

namespace lk {

template <typename T> struct Exponentials {
  T maximum;  /* of the row. A NaN is passed over here, and shows in the sum */
  double sum; /* of exp(row - maximum) */

  /* Returns what is subtracted from each term. Until a term counts, the maximum would make them all NaN. */
  __device__ T shift() const { return maximum == -INFINITY ? 0 : maximum; }

  __device__ void raise_to(T greater) {
    if (greater > maximum) sum *= exp(maximum - greater);
    maximum = greater;
  }
};

/* Reads the row once, since a vocabulary's worth of rows would not stay in the cache. The whole block must
 * call this; a team with no row gives a count of 0. */
template <typename T>
__device__ Exponentials<T> sum_exponentials(Teams teams, Elements<T> row, int64_t count) {
  auto greater = [](T a, T b) { return fmax(a, b); };
  Exponentials<T> seen = {-INFINITY, 0};
  each_pack<T>(teams, count, [&](int64_t first) {
    Pack<T> x = row.load(first, count, -INFINITY);
    T maximum = seen.maximum;
    each_lane<T>([&](int lane) { maximum = greater(maximum, x.lane[lane]); });
    seen.raise_to(maximum);
    seen.sum += sum_of_lanes<T>([&](int lane) { return exp(x.lane[lane] - seen.shift()); });
  });
  seen.raise_to(teams.combine(seen.maximum, greater));
  return {seen.maximum, teams.sum(seen.sum)};
}

} // namespace lk
