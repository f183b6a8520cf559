/* Each thread writes one element. The transposed product gathers from the outputs that read its input, so it
 * needs no atomics and sums in a fixed order. */
#include "backends/cuda/kernels/launch.cuh"
#include "kernels/resample.h"

namespace lk {
namespace {

template <typename T> __global__ void forward_kernel(lk_resample_arguments p) {
  int64_t at = thread_in_grid(), line = at / p.inner, block = line / p.outputs, o = line - block * p.outputs;
  if (block >= p.outer) return;
  const T *input = (const T *)p.input + block * p.inputs * p.inner + (at - line * p.inner);
  const T *weight = (const T *)p.weights + o * p.taps;
  lk_window_span span = p.spans[o];
  T sum = 0;
  for (int64_t i = span.first; i < span.end; i++) sum += *weight++ * input[i * p.inner];
  ((T *)p.output)[at] = sum;
}

/* Returns the first output whose span ends after an input, or the number of outputs. */
__device__ int64_t first_reader(const lk_resample_arguments &p, int64_t input) {
  int64_t low = 0, high = p.outputs;
  while (low < high) {
    int64_t middle = (low + high) / 2;
    if (p.spans[middle].end > input)
      high = middle;
    else
      low = middle + 1;
  }
  return low;
}

template <typename T> __global__ void transposed_kernel(lk_resample_arguments p) {
  int64_t at = thread_in_grid(), line = at / p.inner, block = line / p.inputs, i = line - block * p.inputs;
  if (block >= p.outer) return;
  const T *output = (const T *)p.output + block * p.outputs * p.inner + (at - line * p.inner);
  T sum = 0;
  for (int64_t o = first_reader(p, i); o < p.outputs && p.spans[o].first <= i; o++)
    sum += ((const T *)p.weights)[o * p.taps + i - p.spans[o].first] * output[o * p.inner];
  ((T *)p.input)[at] = sum;
}

template <typename T> lk_status resample(lk_device *device, const void *arguments) {
  const auto &p = *(const lk_resample_arguments *)arguments;
  return launch(device, forward_kernel<T>, blocks_for(p.outer * p.outputs * p.inner), p);
}

template <typename T> lk_status resample_transposed(lk_device *device, const void *arguments) {
  const auto &p = *(const lk_resample_arguments *)arguments;
  return launch(device, transposed_kernel<T>, blocks_for(p.outer * p.inputs * p.inner), p);
}

LK_CUDA_FLOATING_KERNEL("resample", resample);
LK_CUDA_FLOATING_KERNEL("resample_transposed", resample_transposed);

} // namespace
} // namespace lk
