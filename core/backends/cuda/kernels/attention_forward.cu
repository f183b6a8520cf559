/* The softmax is taken as the keys go by: when a row's maximum rises, what it has summed is scaled down. */
#include "backends/cuda/kernels/attention.cuh"

namespace lk {
namespace {

/* This holds the running softmax of a thread's two rows. */
struct RunningSoftmax {
  float maximum[2] = {-INFINITY, -INFINITY}; /* a NaN is passed over here, and shows in the sum */
  float sum[2] = {0, 0};                     /* this thread's share */

  /* Until a score counts, the maximum would make them all NaN. */
  __device__ float shift(int half) const { return maximum[half] == -INFINITY ? 0 : maximum[half]; }

  /* Turns scores into weights that are yet to be divided by their sum, and brings `result` to their scale. */
  template <int count, int width>
  __device__ __forceinline__ void weigh(float steepness, Sums<count> &scores, Sums<width> &result) {
    float before[2] = {maximum[0], maximum[1]}, decay[2];
    each_cell<count>([&](Cell cell) { maximum[cell.half()] = fmaxf(maximum[cell.half()], scores[cell]); });
    for (int half = 0; half < 2; half++) {
      maximum[half] = across_row(maximum[half], [](float a, float b) { return fmaxf(a, b); });
      decay[half] = quick_exp2((before[half] - shift(half)) * steepness);
      sum[half] *= decay[half];
    }
    each_cell<width>([&](Cell cell) { result[cell] *= decay[cell.half()]; });
    each_cell<count>([&](Cell cell) {
      scores[cell] = quick_exp2((scores[cell] - shift(cell.half())) * steepness);
      sum[cell.half()] += scores[cell];
    });
  }
};

template <typename Work>
__global__ void __launch_bounds__(block_threads, Work::is_lean &&has_warpgroups() ? 2 : 1)
    forward_kernel(const __grid_constant__ Work work) {
  constexpr int width = Work::width;
  const lk_attention_arguments &p = work.p;
  int first_query = work.first_query() + first_row_of_warp(), seen = keys_in_sight(work);
  Factor<width> queries;
  Sums<width> result = {};
  RunningSoftmax softmax;

  auto start = [&] { queries.load(work.matrix(p.query, work.queries, p.width), first_query); };
  each_key_tile(work, start, [&](const Stage<width> &stage, int first_key) {
    if (first_key >= seen) return;
    Patch<tile_rows, false> patch = {first_query, first_key};
    Sums<tile_rows> weights;
    start_times_transpose(weights, queries, stage.first, 0);
    finish_product(weights);
    patch.score(work, weights);
    softmax.weigh(work.steepness(), weights, result);
    if (work.drops()) {
      each_cell<tile_rows>([&](Cell cell) {
        weights[cell] *=
            stage.survivors.template factor<block_rows, tile_rows>(work, patch.query(cell), patch.key(cell));
      });
    }
    start_adding_product(result, weights.rounded(), stage.second, 0);
    finish_product(result);
  });

  float inverse[2];
  for (int half = 0; half < 2; half++) {
    float sum = row_sum(softmax.sum[half]);
    inverse[half] = sum == 0 ? 0 : 1 / sum;
    int query = first_query + row_of_half(half);
    if (query < work.queries && first_own_column() == 0)
      work.statistics()[query] = {softmax.shift(half), log2f(inverse[half]), 0};
  }
  each_cell<width>([&](Cell cell) { result[cell] *= inverse[cell.half()]; });
  result.store(work.matrix(p.output, work.queries, p.value_width), first_query, 1);
}

} // namespace
} // namespace lk

lk_status lk_cuda_attention(lk_device *device, const void *arguments) {
  using namespace lk;
  const auto &p = *(const lk_attention_arguments *)arguments;
  return launch_attention(device, p, p.queries, [](auto work) { return forward_kernel<decltype(work)>; });
}
LK_KERNEL("attention", LK_BFLOAT16, lk_cuda_attention);
