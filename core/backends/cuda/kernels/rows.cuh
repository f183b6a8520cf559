/* A team takes a dense row, pack by pack. A second pass over the row finds it in the cache. */
#pragma once

#include "backends/cuda/kernels/pack.cuh"
#include "backends/cuda/kernels/team.cuh"

namespace lk {

template <typename T> Teams teams_for_rows(int64_t columns) {
  return Teams::for_rows(LK_CEIL_DIV(columns, Pack<T>::lanes));
}

/* Calls visit(first) with the start of each of this member's packs. */
template <typename T, typename Visit> __device__ void each_pack(Teams teams, int64_t count, Visit visit) {
  constexpr int lanes = Pack<T>::lanes;
#pragma unroll 1
  for (int64_t first = teams.member() * lanes; first < count; first += teams.size * lanes) visit(first);
}

struct Row {
  int64_t index, first, count;

  /* A team past the last row gets an empty one, because its threads must still reach the block's barriers. */
  static __device__ Row of(Teams teams, int64_t rows, int64_t columns) {
    int64_t index = teams.team(blockIdx.x);
    return index < rows ? Row{index, index * columns, columns} : Row{0, 0, 0};
  }
};

} // namespace lk
