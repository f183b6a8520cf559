/* Two kernels compute the weights again: one for the queries' gradient, and then one for the keys' and the
 * values'. A single kernel would save two of the seven products, but would need atomic sums. */
#include "backends/cuda/kernels/attention.cuh"

namespace lk {
namespace {

template <typename Work> __device__ float weight_of(const Work &work, float score, const Statistics &row) {
  return quick_exp2(fmaf(score - row.shift, work.steepness(), row.log_inverse));
}

/* Completes the statistics of a thread's two queries. The weights times their gradients sum to what the
 * result times its gradient does. */
template <int width>
__device__ __forceinline__ void add_totals(const Attention &work, int first_query, Factor<width> &grad,
                                           Statistics (&rows)[2]) {
  Factor<width> result;
  result.load(work.matrix(work.p.result, work.queries, work.p.value_width), first_query);
  float shares[2] = {0, 0};
  each_cell<width>([&](Cell cell) { shares[cell.half()] += result[cell] * grad[cell]; });
  for (int half = 0; half < 2; half++) {
    float total = row_sum(shares[half]);
    int query = first_query + row_of_half(half);
    if (query >= work.queries) continue;
    Statistics &kept = work.statistics()[query];
    rows[half] = {kept.shift, kept.log_inverse, total};
    if (first_own_column() == 0) kept.total = total;
  }
}

template <typename Work>
__global__ void __launch_bounds__(block_threads, Work::is_lean &&has_warpgroups() ? 2 : 1)
    queries_kernel(const __grid_constant__ Work work) {
  constexpr int width = Work::width;
  /* So many keys are taken at once. More would not fit the registers. */
  constexpr int count = Work::is_lean || width == narrow_head ? 32 : 16;
  const lk_attention_arguments &p = work.p;
  int first_query = work.first_query() + first_row_of_warp(), seen = keys_in_sight(work);
  Factor<width> queries, grad;
  Statistics rows[2] = {};
  Sums<width> grad_queries = {};

  auto start = [&] {
    queries.load(work.matrix(p.query, work.queries, p.width), first_query);
    grad.load(work.matrix(p.grad, work.queries, p.value_width), first_query);
    add_totals(work, first_query, grad, rows);
  };
  if (!p.grad_query.data) return start();
  each_key_tile(work, start, [&](const Stage<width> &stage, int first_key) {
#pragma unroll 1
    for (int done = 0; done < tile_rows && first_key + done < seen; done += count) {
      Patch<count, false> patch = {first_query, first_key + done};
      Sums<count> weights, slopes;
      start_times_transpose(weights, queries, stage.first, done);
      start_times_transpose(slopes, grad, stage.second, done);
      finish_product<1>(weights);
      patch.score(work, weights);
      each_cell<count>([&](Cell cell) { weights[cell] = weight_of(work, weights[cell], rows[cell.half()]); });
      finish_product(slopes);
      if (work.drops()) {
        each_cell<count>([&](Cell cell) {
          slopes[cell] *= stage.survivors.template factor<block_rows, tile_rows>(work, patch.query(cell),
                                                                                 patch.key(cell));
        });
      }
      each_cell<count>(
          [&](Cell cell) { slopes[cell] = weights[cell] * (slopes[cell] - rows[cell.half()].total); });
      start_adding_product(grad_queries, slopes.rounded(), stage.first, done);
      finish_product(grad_queries);
    }
  });
  grad_queries.store(work.matrix(p.grad_query, work.queries, p.width), first_query, work.scale);
}

/* This is like each_key_tile, but it goes over the queries that can see this block's keys. A query past the
 * last is all zeros, as is its gradient, so it adds nothing. */
template <typename Work, typename Start, typename Compute>
__device__ __forceinline__ void each_query_tile(const Work &work, Start start, Compute compute) {
  Matrix queries = work.matrix(work.p.query, work.queries, work.p.width);
  Matrix grad = work.matrix(work.p.grad, work.queries, work.p.value_width);
  const Statistics *statistics = work.statistics();
  int first_key = work.first_key();
  auto prepare = [&](Stage<Work::width> &stage, int first) {
    int query = first + (int)threadIdx.x;
    if (threadIdx.x < tile_rows)
      start_copy(&stage.statistics[threadIdx.x], statistics + query, query < work.queries);
    if (work.drops()) stage.survivors.template draw<tile_rows, block_rows>(work, first, first_key);
  };
  each_tile<Work>(queries, grad, work.p.options.causal ? first_key : 0, work.queries, prepare, start,
                  compute);
}

template <typename Work>
__global__ void __launch_bounds__(block_threads, 1) keys_kernel(const __grid_constant__ Work work) {
  constexpr int width = Work::width;
  constexpr int count = Work::is_lean ? 64 : width == narrow_head ? 32 : 16;
  const lk_attention_arguments &p = work.p;
  int first_key = work.first_key() + first_row_of_warp();
  int first_key_of_product = work.first_key() + first_row_of_product();
  Factor<width> keys, values;
  Sums<width> grad_keys = {}, grad_values = {};

  auto start = [&] {
    keys.load(work.matrix(p.key, work.keys, p.width), first_key);
    values.load(work.matrix(p.value, work.keys, p.value_width), first_key);
  };
  each_query_tile(work, start, [&](const Stage<width> &stage, int first_query) {
#pragma unroll 1
    for (int done = 0; done < tile_rows && first_query + done < work.queries; done += count) {
      if (first_key_of_product >= work.keys_before(first_query + done + count)) continue;
      Patch<count, true> patch = {first_query + done, first_key};
      auto drop = [&](Sums<count> &terms) {
        each_cell<count>([&](Cell cell) {
          terms[cell] *= stage.survivors.template factor<tile_rows, block_rows>(work, patch.query(cell),
                                                                                patch.key(cell));
        });
      };
      Sums<count> weights, slopes;
      start_times_transpose(weights, keys, stage.first, done);
      start_times_transpose(slopes, values, stage.second, done);
      finish_product<1>(weights);
      patch.score(work, weights);
      const Statistics *rows = stage.statistics + done;
      each_cell<count>(
          [&](Cell cell) { weights[cell] = weight_of(work, weights[cell], rows[cell.column()]); });
      auto add_to_values = [&] {
        Sums<count> kept = weights;
        if (work.drops()) drop(kept);
        start_adding_product(grad_values, kept.rounded(), stage.second, done);
      };
      /* Where products do not run in the background, an early start would only cost registers. */
      if (has_warpgroups()) add_to_values();

      finish_product<1>(slopes);
      if (work.drops()) drop(slopes);
      each_cell<count>(
          [&](Cell cell) { slopes[cell] = weights[cell] * (slopes[cell] - rows[cell.column()].total); });
      start_adding_product(grad_keys, slopes.rounded(), stage.first, done);
      if (!has_warpgroups()) add_to_values();
      finish_product(grad_keys);
      finish_product(grad_values);
    }
  });
  if (p.grad_key.data) grad_keys.store(work.matrix(p.grad_key, work.keys, p.width), first_key, work.scale);
  if (p.grad_value.data) grad_values.store(work.matrix(p.grad_value, work.keys, p.value_width), first_key, 1);
}

} // namespace
} // namespace lk

lk_status lk_cuda_attention_backward(lk_device *device, const void *arguments) {
  using namespace lk;
  const auto &p = *(const lk_attention_arguments *)arguments;
  LK_TRY(launch_attention(device, p, p.queries, [](auto work) { return queries_kernel<decltype(work)>; }));
  if (!p.grad_key.data && !p.grad_value.data) return LK_OK;
  return launch_attention(device, p, p.keys, [](auto work) { return keys_kernel<decltype(work)>; });
}
LK_KERNEL("attention_backward", LK_BFLOAT16, lk_cuda_attention_backward);
