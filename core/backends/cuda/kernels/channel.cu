/* A network has too few channels to fill a GPU, so each is cut into pieces. A team sums each piece, and a
 * second launch adds the pieces up. */
#include "backends/cuda/kernels/team.cuh"
#include "kernels/channel.h"

namespace lk {
namespace {

constexpr int64_t enough_blocks = 1024;    /* fixed, so that results do not depend on the GPU */
constexpr int64_t least_thread_share = 32; /* elements that repay a second launch */

struct Totals {
  double sum, product;
  __device__ Totals operator+(Totals other) const { return {sum + other.sum, product + other.product}; }
};

struct Pass {
  Teams teams;
  int64_t pieces;
  Totals *partials; /* [pieces, channels], when there are several pieces */
};

__device__ void finish(const lk_channel_sums_arguments &p, int64_t channel, Totals totals) {
  p.sums[channel] = totals.sum / p.divisor;
  p.products[channel] = totals.product / p.divisor;
}

template <typename T> __global__ void sum_kernel(lk_channel_sums_arguments p, Pass pass) {
  int64_t channels = p.sizes.channels, inner = p.sizes.inner, piece = blockIdx.x % pass.pieces;
  int64_t channel = pass.teams.team(blockIdx.x / pass.pieces), step = pass.pieces * pass.teams.size;
  int64_t count = channel < channels ? p.sizes.outer * inner : 0;
  Totals totals = {0, 0};
  for (int64_t i = piece * pass.teams.size + pass.teams.member(); i < count; i += step) {
    int64_t at = (i / inner * channels + channel) * inner + i % inner;
    double deviation = ((const T *)p.input)[at] - p.centre[channel];
    double weight = p.weights ? ((const T *)p.weights)[at] : deviation;
    totals = totals + Totals{weight, weight * deviation};
  }
  totals = pass.teams.sum(totals);
  if (channel >= channels || pass.teams.member() != 0) return;
  if (pass.pieces == 1)
    finish(p, channel, totals);
  else
    pass.partials[piece * channels + channel] = totals;
}

__global__ void join_kernel(lk_channel_sums_arguments p, Pass pass) {
  int64_t channels = p.sizes.channels, channel = pass.teams.team(blockIdx.x);
  Totals totals = {0, 0};
  for (int64_t piece = pass.teams.member(); channel < channels && piece < pass.pieces;
       piece += pass.teams.size)
    totals = totals + pass.partials[piece * channels + channel];
  totals = pass.teams.sum(totals);
  if (channel < channels && pass.teams.member() == 0) finish(p, channel, totals);
}

template <typename T> lk_status channel_sums(lk_device *device, const void *arguments) {
  static_assert(enough_blocks * block_threads * sizeof(Totals) <= LK_CUDA_WORKSPACE_BYTES);
  const auto &p = *(const lk_channel_sums_arguments *)arguments;
  int64_t channels = p.sizes.channels, count = p.sizes.outer * p.sizes.inner;
  Teams teams = p.sizes.inner == 1 ? Teams::for_columns(count, channels) : Teams::for_rows(count);
  int64_t blocks = teams.blocks_for(channels);
  int64_t pieces = LK_MAX(1, LK_MIN(enough_blocks / blocks, count / (teams.size * least_thread_share)));
  Pass pass = {teams, pieces, (Totals *)lk_cuda_context_of(device)->workspace};
  LK_TRY(launch(device, sum_kernel<T>, blocks * pieces, p, pass));
  if (pieces == 1) return LK_OK;
  pass.teams = Teams::for_columns(pieces, channels);
  return launch(device, join_kernel, pass.teams.blocks_for(channels), p, pass);
}
LK_CUDA_FLOATING_KERNEL("channel_sums", channel_sums);

template <typename T> __global__ void affine_kernel(lk_channel_affine_arguments p, int64_t count) {
  int64_t at = thread_in_grid();
  if (at >= count) return;
  int64_t channel = at / p.sizes.inner % p.sizes.channels;
  T value = (T)((((const T *)p.input)[at] - p.centre[channel]) * p.scale[channel] + p.shift[channel]);
  T *y = (T *)p.output + at;
  *y = p.accumulate ? *y + value : value;
}

template <typename T> lk_status channel_affine(lk_device *device, const void *arguments) {
  const auto &p = *(const lk_channel_affine_arguments *)arguments;
  int64_t count = p.sizes.outer * p.sizes.channels * p.sizes.inner;
  return launch(device, affine_kernel<T>, blocks_for(count), p, count);
}
LK_CUDA_FLOATING_KERNEL("channel_affine", channel_affine);

} // namespace
} // namespace lk
