/* A team scans each row or column. A member totals its own stretch, learns the total of those before it, and
 * then goes over its stretch again. */
#include "backends/cuda/kernels/element.cuh"
#include "backends/cuda/kernels/team.cuh"
#include "kernels/scan.h"

namespace lk {
namespace {

struct Sum {
  static constexpr int identity = 0;
  template <typename Value> static __device__ Value join(Value a, Value b) { return a + b; }
};

struct Product {
  static constexpr int identity = 1;
  template <typename Value> static __device__ Value join(Value a, Value b) { return a * b; }
};

/* Returns the total of the values of the team's earlier members. The whole block must call this. */
template <typename Total, typename Value> __device__ Value total_before(Teams teams, Value value) {
  Value before = Total::identity;
  for (int distance = teams.spacing; distance < teams.spacing * teams.size; distance *= 2) {
    Value other = exchange(value, distance);
    if (threadIdx.x & distance) before = Total::join(other, before);
    value = Total::join(value, other);
  }
  return before;
}

template <typename Total, typename T> __global__ void scan_kernel(lk_scan_arguments p, Teams teams) {
  int64_t line = teams.team(blockIdx.x), stretch = LK_CEIL_DIV(p.size, teams.size);
  int64_t first = teams.member() * stretch;
  int64_t end = line < p.outer * p.inner ? LK_MIN(first + stretch, p.size) : first;
  int64_t start = (line / p.inner * p.size + (p.reversed ? p.size - 1 : 0)) * p.inner + line % p.inner;
  int64_t step = p.reversed ? -p.inner : p.inner;
  const T *input = (const T *)p.input;

  Wide<T> total = Total::identity;
  for (int64_t i = first; i < end; i++) total = Total::join(total, (Wide<T>)input[start + i * step]);
  total = total_before<Total>(teams, total);
  for (int64_t i = first; i < end; i++) {
    total = Total::join(total, (Wide<T>)input[start + i * step]);
    ((T *)p.output)[start + i * step] = (T)total;
  }
}

template <typename Total, typename T> lk_status scan(lk_device *device, const void *arguments) {
  const auto &p = *(const lk_scan_arguments *)arguments;
  Teams teams = p.inner == 1 ? Teams::for_rows(p.size) : Teams::for_columns(p.size, p.inner);
  return launch(device, scan_kernel<Total, T>, teams.blocks_for(p.outer * p.inner), p, teams);
}

template <typename T> constexpr lk_kernel_function cumsum = scan<Sum, T>;
template <typename T> constexpr lk_kernel_function cumprod = scan<Product, T>;
LK_CUDA_NUMERIC_KERNEL("cumsum", cumsum);
LK_CUDA_NUMERIC_KERNEL("cumprod", cumprod);

} // namespace
} // namespace lk
