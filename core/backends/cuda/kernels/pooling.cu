/* Each thread writes one element or, with channels last, a pack of channels. A backward gathers from the
 * windows over its input, so it needs no atomics and sums in a fixed order. */
#include "backends/cuda/kernels/launch.cuh"
#include "backends/cuda/kernels/pack.cuh"
#include "kernels/pooling.h"

namespace lk {
namespace {

enum class Pool { max, average };

/* This is what one thread writes. Without `packed` there is one channel, so all but the first lane is
 * compiled away. */
template <typename T, bool packed> struct Place {
  int64_t channels, first, plane, row, column;

  __device__ Place(const lk_pooling &s, int64_t rows, int64_t columns) : channels(packed ? s.channels : 1) {
    int64_t packs = LK_CEIL_DIV(channels, Pack<T>::lanes), point = thread_in_grid() / packs;
    first = thread_in_grid() % packs * Pack<T>::lanes;
    plane = point / columns / rows, row = point / columns % rows, column = point % columns;
  }

  /* A point counts from the start of a tensor, and has an element for each channel. */
  __device__ Pack<T> load(Elements<T> x, int64_t point) const {
    return (x + point * channels).load(first, channels);
  }
  __device__ void store(Elements<T> x, int64_t point, const Pack<T> &pack) const {
    (x + point * channels).store(first, channels, pack);
  }

  template <typename Visit> __device__ void each_channel(Visit visit) const {
    each_lane<T>([&](int lane) {
      if (first + lane < channels) visit(lane);
    });
  }
};

template <typename T, Pool pool, bool packed>
__global__ void forward_kernel(lk_pooling_arguments p, lk_dtype dtype) {
  const lk_pooling &s = p.sizes;
  Place<T, packed> place(s, s.rows.output, s.columns.output);
  if (place.plane >= s.planes) return;
  lk_window_span ys = lk_pooling_window(&s, &s.rows, place.row),
                 xs = lk_pooling_window(&s, &s.columns, place.column);
  int64_t width = s.columns.input, origin = place.plane * s.rows.input * width;
  int64_t point = (place.plane * s.rows.output + place.row) * s.columns.output + place.column;
  Elements<T> input(p.input, dtype), output(p.output, dtype);
  if constexpr (pool == Pool::max) {
    int64_t positions[Pack<T>::lanes];
    each_lane<T>([&](int lane) {
      positions[lane] = ys.first < ys.end && xs.first < xs.end ? ys.first * width + xs.first : -1;
    });
    Pack<T> best = pack_of<T>([](int) { return -INFINITY; });
    for (int64_t y = ys.first; y < ys.end; y += s.rows.dilation) {
      for (int64_t at = y * width + xs.first; at < y * width + xs.end; at += s.columns.dilation) {
        Pack<T> values = place.load(input, origin + at);
        each_lane<T>([&](int lane) {
          T value = values.lane[lane];
          if (value > best.lane[lane] || value != value) best.lane[lane] = value, positions[lane] = at;
        });
      }
    }
    place.store(output, point, best);
    place.each_channel(
        [&](int lane) { p.positions[point * place.channels + place.first + lane] = positions[lane]; });
  } else {
    double sums[Pack<T>::lanes] = {}, divisor = lk_pooling_divisor(&s, place.row, place.column);
    for (int64_t y = ys.first; y < ys.end; y++) {
      for (int64_t x = xs.first; x < xs.end; x++) {
        Pack<T> values = place.load(input, origin + y * width + x);
        each_lane<T>([&](int lane) { sums[lane] += values.lane[lane]; });
      }
    }
    place.store(output, point, pack_of<T>([&](int lane) { return (T)(sums[lane] / divisor); }));
  }
}

template <typename T, Pool pool, bool packed>
__global__ void backward_kernel(lk_pooling_arguments p, lk_dtype dtype) {
  const lk_pooling &s = p.sizes;
  Place<T, packed> place(s, s.rows.input, s.columns.input);
  if (place.plane >= s.planes) return;
  lk_window_span rows = lk_pooling_readers(&s, &s.rows, place.row),
                 columns = lk_pooling_readers(&s, &s.columns, place.column);
  int64_t position = place.row * s.columns.input + place.column;
  Pack<T> sums = {};
  for (int64_t row = rows.first; row < rows.end; row++) {
    for (int64_t column = columns.first; column < columns.end; column++) {
      int64_t reader = (place.plane * s.rows.output + row) * s.columns.output + column;
      Pack<T> grad = place.load(Elements<T>(p.output, dtype), reader);
      place.each_channel([&](int lane) {
        if constexpr (pool == Pool::average)
          sums.lane[lane] += (T)(grad.lane[lane] / lk_pooling_divisor(&s, row, column));
        else if (p.positions[reader * place.channels + place.first + lane] == position)
          sums.lane[lane] += grad.lane[lane];
      });
    }
  }
  place.store(Elements<T>(p.input, dtype), place.plane * s.rows.input * s.columns.input + position, sums);
}

template <typename T> int64_t blocks_over(const lk_pooling &s, int64_t rows, int64_t columns) {
  return blocks_for(s.planes * rows * columns * LK_CEIL_DIV(s.channels, Pack<T>::lanes));
}

template <typename T, Pool pool> lk_status forward(lk_device *device, lk_dtype dtype, const void *arguments) {
  const auto &p = *(const lk_pooling_arguments *)arguments;
  return launch(device, p.sizes.channels > 1 ? forward_kernel<T, pool, true> : forward_kernel<T, pool, false>,
                blocks_over<T>(p.sizes, p.sizes.rows.output, p.sizes.columns.output), p, dtype);
}

template <typename T, Pool pool>
lk_status backward(lk_device *device, lk_dtype dtype, const void *arguments) {
  const auto &p = *(const lk_pooling_arguments *)arguments;
  return launch(device,
                p.sizes.channels > 1 ? backward_kernel<T, pool, true> : backward_kernel<T, pool, false>,
                blocks_over<T>(p.sizes, p.sizes.rows.input, p.sizes.columns.input), p, dtype);
}

template <typename T> constexpr auto max_pool = forward<T, Pool::max>;
template <typename T> constexpr auto max_pool_backward = backward<T, Pool::max>;
template <typename T> constexpr auto average_pool = forward<T, Pool::average>;
template <typename T> constexpr auto average_pool_backward = backward<T, Pool::average>;

LK_CUDA_PACKED_KERNEL("max_pool", max_pool);
LK_CUDA_PACKED_KERNEL("max_pool_backward", max_pool_backward);
LK_CUDA_PACKED_KERNEL("average_pool", average_pool);
LK_CUDA_PACKED_KERNEL("average_pool_backward", average_pool_backward);

} // namespace
} // namespace lk
