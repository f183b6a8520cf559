/* A thread moves packs. They run along a plane or, where `inner` is 1, across the channels.
 *
 * A network has too few channels to fill a GPU, so for a sum each is cut into pieces. A team sums each piece,
 * and a second launch adds the pieces up. */
#include "backends/cuda/kernels/pack.cuh"
#include "backends/cuda/kernels/team.cuh"
#include "kernels/channel.h"

namespace lk {
namespace {

constexpr int64_t least_thread_share = 8; /* packs that repay a second launch */

struct Totals {
  double sum, product;
  __device__ Totals operator+(Totals other) const { return {sum + other.sum, product + other.product}; }
  __device__ void add(double deviation, bool of_gradient, double grad) {
    double weight = of_gradient ? grad : deviation;
    sum += weight;
    product = fma(weight, deviation, product);
  }
};

struct Pass {
  lk_dtype dtype;
  bool has_bfloat16_packs; /* Each row of channels is made of whole, aligned packs of bfloat16. */
  Teams teams;
  int64_t pieces;
  Totals *partials; /* [pieces, channels], when there are several pieces */
};

/* Its many copies would otherwise crowd the loops' registers. */
__device__ __noinline__ void finish(const lk_channel_sums_arguments &p, lk_dtype dtype, int64_t channel,
                                    Totals totals) {
  lk_channel_sums_finish(&p, dtype, channel, totals.sum, totals.product);
}

/* The whole block must call this. */
__device__ void deliver(const lk_channel_sums_arguments &p, const Pass &pass, int64_t channel,
                        Totals totals) {
  totals = pass.teams.sum(totals);
  if (channel >= p.sizes.channels || pass.teams.member() != 0) return;
  if (pass.pieces == 1)
    finish(p, pass.dtype, channel, totals);
  else
    pass.partials[blockIdx.x % pass.pieces * p.sizes.channels + channel] = totals;
}

template <typename T>
__global__ void sum_planes_kernel(const __grid_constant__ lk_channel_sums_arguments p, Pass pass) {
  int64_t channels = p.sizes.channels, inner = p.sizes.inner, packs = LK_CEIL_DIV(inner, Pack<T>::lanes);
  int64_t channel = pass.teams.team(blockIdx.x / pass.pieces),
          count = channel < channels ? p.sizes.outer * packs : 0;
  double centre = count > 0 ? lk_channel_sums_centre(&p, pass.dtype, channel) : 0;
  Totals totals = {0, 0};
  for (int64_t i = blockIdx.x % pass.pieces * pass.teams.size + pass.teams.member(); i < count;
       i += pass.pieces * pass.teams.size) {
    int64_t plane = (i / packs * channels + channel) * inner, first = i % packs * Pack<T>::lanes;
    Pack<T> x = (Elements<T>(p.input, pass.dtype) + plane).load(first, inner);
    Pack<T> grad = p.of_gradient ? (Elements<T>(p.grad, pass.dtype) + plane).load(first, inner) : x;
    each_lane<T>([&](int lane) {
      if (lane < inner - first) totals.add(x.lane[lane] - centre, p.of_gradient, grad.lane[lane]);
    });
  }
  deliver(p, pass, channel, totals);
}

template <typename T>
__global__ void sum_rows_kernel(const __grid_constant__ lk_channel_sums_arguments p, Pass pass) {
  constexpr int lanes = Pack<T>::lanes;
  int64_t channels = p.sizes.channels, first = pass.teams.team(blockIdx.x / pass.pieces) * lanes;
  int64_t rows = first < channels ? p.sizes.outer : 0;
  double centres[lanes];
  Totals totals[lanes] = {};
  each_lane<T>([&](int lane) {
    centres[lane] = first + lane < channels ? lk_channel_sums_centre(&p, pass.dtype, first + lane) : 0;
  });
  auto add = [&](const Pack<T> &x, const Pack<T> &grad) {
    each_lane<T>(
        [&](int lane) { totals[lane].add(x.lane[lane] - centres[lane], p.of_gradient, grad.lane[lane]); });
  };
  const void *grads = p.of_gradient ? p.grad : p.input;
  int64_t row = blockIdx.x % pass.pieces * pass.teams.size + pass.teams.member(),
          step = pass.pieces * pass.teams.size;
  /* The totals leave room for few threads, so each keeps several loads in flight. That needs a loop with no
   * branch. */
  if (std::is_same_v<T, float> && pass.has_bfloat16_packs) {
    Elements<T> x(p.input, LK_BFLOAT16), grad(grads, LK_BFLOAT16);
#pragma unroll 4
    for (; row < rows; row += step)
      add((x + (row * channels + first)).load(), (grad + (row * channels + first)).load());
  }
  for (; row < rows; row += step) {
    add((Elements<T>(p.input, pass.dtype) + row * channels).load(first, channels),
        (Elements<T>(grads, pass.dtype) + row * channels).load(first, channels));
  }
  each_lane<T>([&](int lane) { deliver(p, pass, first + lane, totals[lane]); });
}

__global__ void join_kernel(const __grid_constant__ lk_channel_sums_arguments p, Pass pass) {
  int64_t channels = p.sizes.channels, channel = pass.teams.team(blockIdx.x);
  Totals totals = {0, 0};
  for (int64_t piece = pass.teams.member(); channel < channels && piece < pass.pieces;
       piece += pass.teams.size)
    totals = totals + pass.partials[piece * channels + channel];
  totals = pass.teams.sum(totals);
  if (channel < channels && pass.teams.member() == 0) finish(p, pass.dtype, channel, totals);
}

template <typename T> lk_status channel_sums(lk_device *device, lk_dtype dtype, const void *arguments) {
  constexpr int64_t lanes = Pack<T>::lanes;
  static_assert(enough_blocks * warp_threads * lanes * sizeof(Totals) <= LK_CUDA_WORKSPACE_BYTES);
  const auto &p = *(const lk_channel_sums_arguments *)arguments;
  bool by_rows = p.sizes.inner == 1;
  int64_t channels = p.sizes.channels, sums = by_rows ? LK_CEIL_DIV(channels, lanes) : channels;
  int64_t length = p.sizes.outer * LK_CEIL_DIV(p.sizes.inner, lanes);
  Teams teams = by_rows ? Teams::for_columns(length, sums) : Teams::for_rows(length);
  int64_t blocks = teams.blocks_for(sums);
  int64_t pieces = LK_MAX(1, LK_MIN(enough_blocks / blocks, length / (teams.size * least_thread_share)));
  bool is_aligned = channels % lanes == 0 && ((uintptr_t)p.input | (uintptr_t)p.grad) % pack_alignment == 0;
  Pass pass = {dtype, dtype == LK_BFLOAT16 && is_aligned, teams, pieces,
               (Totals *)lk_cuda_context_of(device)->workspace};
  LK_TRY(launch(device, by_rows ? sum_rows_kernel<T> : sum_planes_kernel<T>, blocks * pieces, p, pass));
  if (pieces == 1) return LK_OK;
  pass.teams = Teams::for_columns(pieces, LK_MIN(channels, 8)); /* few side by side make more blocks */
  return launch(device, join_kernel, pass.teams.blocks_for(channels), p, pass);
}
LK_CUDA_PACKED_KERNEL("channel_sums", channel_sums);

__global__ void factors_kernel(lk_batch_norm_arguments p) {
  if (thread_in_grid() < p.channels) lk_batch_norm_write_factors(&p, thread_in_grid());
}

lk_status batch_norm_factors(lk_device *device, const void *arguments) {
  const auto &p = *(const lk_batch_norm_arguments *)arguments;
  return launch(device, factors_kernel, blocks_for(p.channels), p);
}
LK_KERNEL("batch_norm_factors", LK_FLOAT64, batch_norm_factors);

template <typename T> struct Line {
  T centre, scale, shift, gain;

  static __device__ Line of(const lk_channel_affine_arguments &p, int64_t channel) {
    lk_channel_line line = lk_channel_line_of(&p, channel, std::is_same_v<T, float>);
    return {(T)line.centre, (T)line.scale, (T)line.shift, (T)line.gain};
  }
};

/* Maps the pack from `first` of the `count` elements at `start`. line_of(lane) gives a lane's Line. */
template <typename T, typename LineOf>
__device__ void map_pack(const lk_channel_affine_arguments &p, lk_dtype dtype, int64_t start, int64_t first,
                         int64_t count, LineOf line_of) {
  Pack<T> y = (Elements<T>(p.input, dtype) + start).load(first, count);
  each_lane<T>([&](int lane) {
    Line<T> line = line_of(lane);
    y.lane[lane] = (y.lane[lane] - line.centre) * line.scale + line.shift;
  });
  if (p.addend) {
    Pack<T> addend = (Elements<T>(p.addend, dtype) + start).load(first, count);
    each_lane<T>([&](int lane) { y.lane[lane] += addend.lane[lane] * line_of(lane).gain; });
  }
  (Elements<T>(p.output, dtype) + start).store(first, count, y);
}

template <typename T> __global__ void map_planes_kernel(lk_channel_affine_arguments p, lk_dtype dtype) {
  int64_t inner = p.sizes.inner, packs = LK_CEIL_DIV(inner, Pack<T>::lanes), plane = thread_in_grid() / packs;
  if (plane >= p.sizes.outer * p.sizes.channels) return;
  Line<T> line = Line<T>::of(p, plane % p.sizes.channels);
  map_pack<T>(p, dtype, plane * inner, thread_in_grid() % packs * Pack<T>::lanes, inner,
              [&](int) { return line; });
}

/* A thread takes the same channels of several rows, which lie `step` apart, so it finds their lines once. */
template <typename T>
__global__ void map_rows_kernel(lk_channel_affine_arguments p, lk_dtype dtype, int64_t step) {
  int64_t channels = p.sizes.channels, packs = LK_CEIL_DIV(channels, Pack<T>::lanes);
  int64_t row = thread_in_grid() / packs, first = thread_in_grid() % packs * Pack<T>::lanes;
  if (row >= step) return;
  Line<T> lines[Pack<T>::lanes];
  each_lane<T>([&](int lane) { lines[lane] = Line<T>::of(p, LK_MIN(first + lane, channels - 1)); });
  for (; row < p.sizes.outer; row += step)
    map_pack<T>(p, dtype, row * channels, first, channels, [&](int lane) { return lines[lane]; });
}

template <typename T> lk_status channel_affine(lk_device *device, lk_dtype dtype, const void *arguments) {
  constexpr int64_t lanes = Pack<T>::lanes, rows_each = 8;
  const auto &p = *(const lk_channel_affine_arguments *)arguments;
  if (p.sizes.inner > 1) {
    int64_t packs = p.sizes.outer * p.sizes.channels * LK_CEIL_DIV(p.sizes.inner, lanes);
    return launch(device, map_planes_kernel<T>, blocks_for(packs), p, dtype);
  }
  int64_t step = LK_CEIL_DIV(p.sizes.outer, rows_each);
  return launch(device, map_rows_kernel<T>, blocks_for(step * LK_CEIL_DIV(p.sizes.channels, lanes)), p, dtype,
                step);
}
LK_CUDA_PACKED_KERNEL("channel_affine", channel_affine);

} // namespace
} // namespace lk
