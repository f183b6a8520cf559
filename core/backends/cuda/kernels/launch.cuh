/* These helpers launch and register kernels. Grids have one dimension, and every block has block_threads
 * threads. */
#pragma once

#include "backends/cuda/context.h"
#include "backends/cuda/kernels/enqueue.cuh"
#include "tensor/dtype.h"

#include <math.h>

namespace lk {

constexpr int block_threads = 256;

/* Each block gets `shared_bytes` of requested_memory. */
template <size_t shared_bytes = 0, typename Kernel, typename... Arguments>
lk_status launch(const lk_device *device, Kernel kernel, int64_t blocks, const Arguments &...arguments) {
  LK_REQUIRE(blocks <= INT32_MAX, "the op needs %lld blocks of threads, more than %s can launch",
             (long long)blocks, device->name);
  LK_TRY(lk_cuda_select(device));
  enqueue(kernel, (unsigned)blocks, block_threads, shared_bytes, lk_cuda_compute_stream(device),
          arguments...);
  return lk_cuda_check(device, "a kernel launch", cudaGetLastError());
}

inline int64_t blocks_for(int64_t threads) { return LK_CEIL_DIV(threads, block_threads); }

__device__ inline int64_t thread_in_grid() { return (int64_t)blockIdx.x * block_threads + threadIdx.x; }

/* Returns the position of the last value that is at most `bound`. The values rise, and the first is at most
 * `bound`. */
template <typename Value> __device__ int last_at_most(const Value *values, int count, int64_t bound) {
  int low = 0, high = count;
  while (high - low > 1) {
    int middle = (low + high) / 2;
    (values[middle] <= bound ? low : high) = middle;
  }
  return low;
}

/* Adapts a function of (device, dtype, arguments) to be a kernel function. */
template <auto run, lk_dtype dtype> lk_status with_dtype(lk_device *device, const void *arguments) {
  return run(device, dtype, arguments);
}

} // namespace lk

/* These register a function template over the type computed in. */
#define LK_CUDA_FLOATING_KERNEL(name, function) \
  LK_KERNEL(name, LK_FLOAT32, function<float>); \
  LK_KERNEL(name, LK_FLOAT64, function<double>)
#define LK_CUDA_NUMERIC_KERNEL(name, function) \
  LK_CUDA_FLOATING_KERNEL(name, function);     \
  LK_KERNEL(name, LK_INT64, function<int64_t>)
