/* A thread makes the binary search for one value. */
#include "backends/cuda/kernels/launch.cuh"
#include "kernels/search.h"

namespace lk {
namespace {

template <typename T> __global__ void search_kernel(lk_search_arguments p) {
  int64_t i = thread_in_grid();
  if (i >= p.rows * p.count) return;
  const T *row = (const T *)p.sorted + i / p.count * p.columns, value = ((const T *)p.values)[i];
  int64_t low = 0, high = p.columns;
  while (low < high) {
    int64_t middle = (low + high) / 2;
    if (LK_GOES_AFTER(value, row[middle], p.after_equals))
      low = middle + 1;
    else
      high = middle;
  }
  p.places[i] = low;
}

template <typename T> lk_status search(lk_device *device, const void *arguments) {
  const auto &p = *(const lk_search_arguments *)arguments;
  return launch(device, search_kernel<T>, blocks_for(p.rows * p.count), p);
}
LK_CUDA_NUMERIC_KERNEL("search", search);

} // namespace
} // namespace lk
