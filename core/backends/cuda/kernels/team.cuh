/* A block divides into teams, each of which reduces one row or column. The order of a reduction depends only
 * on the shape, so every run and every GPU gives the same bits. */
#pragma once

#include "backends/cuda/kernels/launch.cuh"

#include <string.h>

namespace lk {

constexpr int warp_threads = 32;
constexpr int64_t enough_blocks = 1024; /* to fill a GPU; fixed, so that results do not depend on which */

/* Returns the value of thread `threadIdx.x ^ distance`. The whole block must call this. */
template <typename Value> __device__ Value exchange(Value value, int distance) {
  static_assert(sizeof(Value) % sizeof(uint32_t) == 0);
  constexpr int words = sizeof(Value) / sizeof(uint32_t);
  __shared__ uint32_t mailbox[words][block_threads];
  uint32_t word[words];
  memcpy(word, &value, sizeof value);
  if (distance < warp_threads) {
    for (int i = 0; i < words; i++) word[i] = __shfl_xor_sync(~0U, word[i], distance);
  } else {
    for (int i = 0; i < words; i++) mailbox[i][threadIdx.x] = word[i];
    __syncthreads(); /* all have written */
    for (int i = 0; i < words; i++) word[i] = mailbox[i][threadIdx.x ^ distance];
    __syncthreads(); /* all have read */
  }
  memcpy(&value, word, sizeof value);
  return value;
}

struct Teams {
  int size;    /* threads in each: a power of two */
  int spacing; /* between a team's threads: 1, or the number of teams in a block */

  /* Returns the smallest team, up to `limit`, whose members have only a few of `length` elements each. */
  static int size_for(int64_t length, int limit) {
    constexpr int64_t few = 4;
    int size = 1;
    while (size < limit && size * few < length) size *= 2;
    return size;
  }

  /* In both, neighbouring threads read neighbouring elements. */
  static Teams for_rows(int64_t length) { return {size_for(length, block_threads), 1}; }
  static Teams for_columns(int64_t length, int64_t columns) {
    int side_by_side = 1;
    while (side_by_side < warp_threads && side_by_side < columns) side_by_side *= 2;
    int size = size_for(length, block_threads / side_by_side);
    return {size, block_threads / size};
  }

  int64_t blocks_for(int64_t teams) const { return LK_CEIL_DIV(teams, block_threads / size); }

  __device__ int member() const { return (int)threadIdx.x / spacing % size; }
  __device__ int64_t team(int64_t block) const {
    return block * (block_threads / size) +
           (spacing == 1 ? (int)threadIdx.x / size : (int)threadIdx.x % spacing);
  }

  /* Gives each member its team's result. The whole block must call this, and `merge` must commute. */
  template <typename Value, typename Merge> __device__ Value combine(Value value, Merge merge) const {
    for (int distance = spacing; distance < spacing * size; distance *= 2)
      value = merge(value, exchange(value, distance));
    return value;
  }

  template <typename Value> __device__ Value sum(Value value) const {
    return combine(value, [](Value a, Value b) { return a + b; });
  }
};

} // namespace lk
