/* A team scans each row or column. A member sums its own stretch, learns the sum of those before it, and then
 * goes over its stretch again. */
#include "backends/cuda/kernels/element.cuh"
#include "backends/cuda/kernels/team.cuh"
#include "kernels/scan.h"

namespace lk {
namespace {

/* Returns the sum of the values of the team's earlier members. The whole block must call this. */
template <typename Value> __device__ Value sum_before(Teams teams, Value value) {
  Value before = 0;
  for (int distance = teams.spacing; distance < teams.spacing * teams.size; distance *= 2) {
    Value other = exchange(value, distance);
    if (threadIdx.x & distance) before += other;
    value += other;
  }
  return before;
}

template <typename T> __global__ void scan_kernel(lk_scan_arguments p, Teams teams) {
  int64_t line = teams.team(blockIdx.x), stretch = LK_CEIL_DIV(p.size, teams.size);
  int64_t first = teams.member() * stretch;
  int64_t end = line < p.outer * p.inner ? LK_MIN(first + stretch, p.size) : first;
  int64_t start = (line / p.inner * p.size + (p.reversed ? p.size - 1 : 0)) * p.inner + line % p.inner;
  int64_t step = p.reversed ? -p.inner : p.inner;
  const T *input = (const T *)p.input;

  Wide<T> sum = 0;
  for (int64_t i = first; i < end; i++) sum += input[start + i * step];
  sum = sum_before(teams, sum);
  for (int64_t i = first; i < end; i++) {
    sum += input[start + i * step];
    ((T *)p.output)[start + i * step] = (T)sum;
  }
}

template <typename T> lk_status cumsum(lk_device *device, const void *arguments) {
  const auto &p = *(const lk_scan_arguments *)arguments;
  Teams teams = p.inner == 1 ? Teams::for_rows(p.size) : Teams::for_columns(p.size, p.inner);
  return launch(device, scan_kernel<T>, teams.blocks_for(p.outer * p.inner), p, teams);
}
LK_CUDA_NUMERIC_KERNEL("cumsum", cumsum);

} // namespace
} // namespace lk
