/* Each thread writes one element. A backward gathers from the windows over its input, so it needs no atomics
 * and sums in a fixed order. */
#include "backends/cuda/kernels/launch.cuh"
#include "kernels/pooling.h"

namespace lk {
namespace {

struct Place {
  int64_t plane, row, column;
};

__device__ Place place_of(int64_t at, int64_t rows, int64_t columns) {
  return {at / columns / rows, at / columns % rows, at % columns};
}

enum class Pool { max, average };

template <typename T, Pool pool> __global__ void forward_kernel(lk_pooling_arguments p, int64_t count) {
  int64_t at = thread_in_grid();
  if (at >= count) return;
  const lk_pooling &s = p.sizes;
  Place place = place_of(at, s.rows.output, s.columns.output);
  lk_window_span ys = lk_pooling_window(&s, &s.rows, place.row),
                 xs = lk_pooling_window(&s, &s.columns, place.column);
  int64_t width = s.columns.input;
  const T *plane = (const T *)p.input + place.plane * s.rows.input * width;
  if constexpr (pool == Pool::max) {
    int64_t position = ys.first < ys.end && xs.first < xs.end ? ys.first * width + xs.first : -1;
    T best = -INFINITY;
    for (int64_t y = ys.first; y < ys.end; y += s.rows.dilation) {
      for (int64_t x = xs.first; x < xs.end; x += s.columns.dilation) {
        T value = plane[y * width + x];
        if (value > best || value != value) best = value, position = y * width + x;
      }
    }
    ((T *)p.output)[at] = best;
    p.positions[at] = position;
  } else {
    double sum = 0;
    for (int64_t y = ys.first; y < ys.end; y++) {
      for (int64_t x = xs.first; x < xs.end; x++) sum += plane[y * width + x];
    }
    ((T *)p.output)[at] = (T)(sum / lk_pooling_divisor(&s, place.row, place.column));
  }
}

template <typename T, Pool pool> __global__ void backward_kernel(lk_pooling_arguments p, int64_t count) {
  int64_t at = thread_in_grid();
  if (at >= count) return;
  const lk_pooling &s = p.sizes;
  Place place = place_of(at, s.rows.input, s.columns.input);
  lk_window_span rows = lk_pooling_readers(&s, &s.rows, place.row),
                 columns = lk_pooling_readers(&s, &s.columns, place.column);
  T sum = 0;
  for (int64_t row = rows.first; row < rows.end; row++) {
    for (int64_t column = columns.first; column < columns.end; column++) {
      int64_t reader = (place.plane * s.rows.output + row) * s.columns.output + column;
      T grad = ((const T *)p.output)[reader];
      if constexpr (pool == Pool::average)
        sum += (T)(grad / lk_pooling_divisor(&s, row, column));
      else if (p.positions[reader] == place.row * s.columns.input + place.column)
        sum += grad;
    }
  }
  ((T *)p.input)[at] = sum;
}

template <typename T, Pool pool> lk_status forward(lk_device *device, const void *arguments) {
  const auto &p = *(const lk_pooling_arguments *)arguments;
  int64_t count = p.sizes.planes * p.sizes.rows.output * p.sizes.columns.output;
  return launch(device, forward_kernel<T, pool>, blocks_for(count), p, count);
}

template <typename T, Pool pool> lk_status backward(lk_device *device, const void *arguments) {
  const auto &p = *(const lk_pooling_arguments *)arguments;
  int64_t count = p.sizes.planes * p.sizes.rows.input * p.sizes.columns.input;
  return launch(device, backward_kernel<T, pool>, blocks_for(count), p, count);
}

template <typename T> constexpr lk_kernel_function max_pool = forward<T, Pool::max>;
template <typename T> constexpr lk_kernel_function max_pool_backward = backward<T, Pool::max>;
template <typename T> constexpr lk_kernel_function average_pool = forward<T, Pool::average>;
template <typename T> constexpr lk_kernel_function average_pool_backward = backward<T, Pool::average>;

LK_CUDA_FLOATING_KERNEL("max_pool", max_pool);
LK_CUDA_FLOATING_KERNEL("max_pool_backward", max_pool_backward);
LK_CUDA_FLOATING_KERNEL("average_pool", average_pool);
LK_CUDA_FLOATING_KERNEL("average_pool_backward", average_pool_backward);

} // namespace
} // namespace lk
