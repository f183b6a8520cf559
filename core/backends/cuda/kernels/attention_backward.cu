/* Two kernels compute the weights again: one for the queries' gradient, and then one for the keys' and the
 * values'. A single kernel would save two of the seven products, but would need atomic sums. */
#include "backends/cuda/kernels/attention.cuh"

namespace lk {
namespace {

__device__ float weight_of(float score, const Statistics &row) {
  return quick_exp(score - row.shift) * row.inverse;
}

/* Completes the statistics of a thread's two queries. The weights times their gradients sum to what the
 * result times its gradient does. */
template <int width>
__device__ __forceinline__ void add_totals(const Attention &work, int first_query, Factor<width> &grad,
                                           Statistics (&rows)[2]) {
  Factor<width> result;
  result.load(work.dense(work.p.result, work.queries, work.p.value_width), first_query);
  float shares[2] = {0, 0};
  each_cell<width>([&](Cell cell) { shares[cell.half()] += result[cell] * grad[cell]; });
  for (int half = 0; half < 2; half++) {
    float total = row_sum(shares[half]);
    int query = first_query + row_of_half(half);
    if (query >= work.queries) continue;
    Statistics &kept = work.statistics()[query];
    rows[half] = {kept.shift, kept.inverse, total};
    if (first_own_column() == 0) kept.total = total;
  }
}

template <typename Work>
__global__ void __launch_bounds__(block_threads, Work::is_lean ? 2 : 1)
    queries_kernel(const __grid_constant__ Work work) {
  constexpr int width = Work::width;
  constexpr int tile = Stage<width>::rows;
  constexpr int count = tile / (Work::is_lean ? 4 : 2); /* keys at once; more would not fit the registers */
  const lk_attention_arguments &p = work.p;
  int first_query = work.first_query() + first_row_of_warp();
  Factor<width> queries, grad;
  Statistics rows[2] = {};
  grad.load(work.input(p.grad, work.queries, p.value_width), first_query);
  add_totals(work, first_query, grad, rows);
  if (!p.grad_query) return;
  queries.load(work.input(p.query, work.queries, p.width), first_query);
  int seen = first_query < work.queries ? work.keys_before(first_query + fragment_rows) : 0;
  Sums<width> grad_queries;

  each_key_tile(work, [&](const Stage<width> &stage, int first_key) {
#pragma unroll 1
    for (int done = 0; done < tile && first_key + done < seen; done += count) {
      Patch<count, false> patch = {first_query, first_key + done};
      Sums<count> scores = times_transpose<count>(queries, stage.first + done);
      patch.score(work, scores);
      Sums<count> slopes = times_transpose<count>(grad, stage.second + done);
      if (work.drops()) {
        each_cell<count>([&](Cell cell) {
          slopes[cell] *=
              stage.survivors.template factor<block_rows, tile>(work, patch.query(cell), patch.key(cell));
        });
      }
      each_cell<count>([&](Cell cell) {
        const Statistics &row = rows[cell.half()];
        slopes[cell] = weight_of(scores[cell], row) * (slopes[cell] - row.total);
      });
      add_product(grad_queries, slopes.rounded(), stage.first + done);
    }
  });
  grad_queries.store(work.dense(p.grad_query, work.queries, p.width), first_query, work.scale);
}

/* Like each_key_tile, over the queries that can see this block's keys. One past the last has statistics of 0,
 * and so no weight. */
template <typename Work, typename Compute>
__device__ __forceinline__ void each_query_tile(const Work &work, Compute compute) {
  constexpr int width = Work::width;
  constexpr int tile = Stage<width>::rows;
  Matrix queries = work.input(work.p.query, work.queries, work.p.width);
  Matrix grad = work.input(work.p.grad, work.queries, work.p.value_width);
  const Statistics *statistics = work.statistics();
  int first_key = work.first_key();
  auto prepare = [&](Stage<width> &stage, int first) {
    int query = first + (int)threadIdx.x;
    bool present = query < work.queries;
    if (threadIdx.x < tile)
      start_copy(&stage.statistics[threadIdx.x], statistics + (present ? query : 0), present);
    if (work.drops()) stage.survivors.template draw<tile, block_rows>(work, first, first_key);
  };
  each_tile<width>(queries, grad, work.p.options.causal ? first_key : 0, work.queries, prepare, compute);
}

template <typename Work>
__global__ void __launch_bounds__(block_threads, 1) keys_kernel(const __grid_constant__ Work work) {
  constexpr int width = Work::width;
  constexpr int tile = Stage<width>::rows, count = tile / 2;
  const lk_attention_arguments &p = work.p;
  int first_key = work.first_key() + first_row_of_warp();
  Factor<width> keys, values;
  keys.load(work.input(p.key, work.keys, p.width), first_key);
  values.load(work.input(p.value, work.keys, p.value_width), first_key);
  Sums<width> grad_keys, grad_values;

  each_query_tile(work, [&](const Stage<width> &stage, int first_query) {
#pragma unroll 1
    for (int done = 0; done < tile && first_query + done < work.queries; done += count) {
      if (first_key >= work.keys_before(first_query + done + count)) continue;
      Patch<count, true> patch = {first_query + done, first_key};
      auto drop = [&](Sums<count> &terms) {
        each_cell<count>([&](Cell cell) {
          terms[cell] *=
              stage.survivors.template factor<tile, block_rows>(work, patch.query(cell), patch.key(cell));
        });
      };
      Sums<count> weights = times_transpose<count>(keys, stage.first + done);
      patch.score(work, weights);
      const Statistics *rows = stage.statistics + done;
      each_cell<count>([&](Cell cell) { weights[cell] = weight_of(weights[cell], rows[cell.column()]); });
      Sums<count> kept = weights;
      if (work.drops()) drop(kept);
      add_product(grad_values, kept.rounded(), stage.second + done);

      Sums<count> slopes = times_transpose<count>(values, stage.second + done);
      if (work.drops()) drop(slopes);
      each_cell<count>(
          [&](Cell cell) { slopes[cell] = weights[cell] * (slopes[cell] - rows[cell.column()].total); });
      add_product(grad_keys, slopes.rounded(), stage.first + done);
    }
  });
  if (p.grad_key) grad_keys.store(work.dense(p.grad_key, work.keys, p.width), first_key, work.scale);
  if (p.grad_value) grad_values.store(work.dense(p.grad_value, work.keys, p.value_width), first_key, 1);
}

} // namespace
} // namespace lk

lk_status lk_cuda_attention_backward(lk_device *device, const void *arguments) {
  using namespace lk;
  const auto &p = *(const lk_attention_arguments *)arguments;
  LK_TRY(launch_attention(device, p, p.queries, [](auto work) { return queries_kernel<decltype(work)>; }));
  if (!p.grad_key && !p.grad_value) return LK_OK;
  return launch_attention(device, p, p.keys, [](auto work) { return keys_kernel<decltype(work)>; });
}
LK_KERNEL("attention_backward", LK_BFLOAT16, lk_cuda_attention_backward);
