/* Attention's kernels share this header. They follow FlashAttention-2: each warp keeps 16 queries (or keys)
 * of one head in registers, and the block passes the keys (or queries) through shared memory, a tile at a
 * time. No thread adds to another's result, so every run gives the same bits. */
#pragma once

#include "backends/cuda/attention.h"
#include "backends/cuda/kernels/fragments.cuh"
#include "backends/cuda/kernels/random.cuh"
#include "kernels/random.h"

namespace lk {

constexpr int block_rows = block_threads / warp_threads * fragment_rows;
constexpr int narrow_head = LK_CUDA_WIDEST_HEAD / 2, wide_head = LK_CUDA_WIDEST_HEAD;

constexpr float log2_of_e = 1.44269504088896340736F;

/* Forward leaves these for each query. Its weights are exp2((score - shift) * steepness + log_inverse). */
struct alignas(pack_alignment) Statistics {
  float shift, log_inverse;
  float total; /* of the weights times their gradients; set by backward */
};
static_assert(sizeof(Statistics) == LK_ATTENTION_STATISTICS * sizeof(float));

struct Attention {
  lk_attention_arguments p;
  int queries, keys;
  int blocks_per_head;
  float scale;
  bool has_dropout;
  uint32_t threshold;
  float kept; /* what dropout multiplies a kept weight by */
  RandomStream stream;

  __device__ int64_t head() const { return blockIdx.x / blocks_per_head; }

  __device__ int64_t offset_of(const lk_attention_operand &x) const {
    int64_t offset = 0;
    auto rest = (uint32_t)head();
#pragma unroll 1
    for (int dim = p.batch.ndim - 1; dim >= 0; rest /= (uint32_t)p.batch.size[dim--])
      offset += rest % (uint32_t)p.batch.size[dim] * x.batch_stride[dim];
    return offset;
  }

  __device__ Matrix matrix(const lk_attention_operand &x, int rows, int64_t width) const {
    return {(uint16_t *)x.data + offset_of(x), x.row_stride, rows, (int)width};
  }

  __device__ Statistics *statistics() const { return (Statistics *)p.statistics + head() * queries; }

  /* Under causality the last queries have the most work, so they start first. */
  __device__ int first_query() const {
    return (blocks_per_head - 1 - (int)(blockIdx.x % blocks_per_head)) * block_rows;
  }
  __device__ int first_key() const { return (int)(blockIdx.x % blocks_per_head) * block_rows; }

  /* Returns how many keys the queries before `end` can see. */
  __device__ int keys_before(int end) const { return p.options.causal ? LK_MIN(keys, end) : keys; }
};

/* One bit for each weight of a block's rows against one tile says whether dropout keeps it. */
struct Survivors {
  uint32_t words[block_threads];

  /* The whole block draws them, for `queries` by `keys` weights. */
  template <int queries, int keys>
  __device__ void draw(const Attention &work, int first_query, int first_key) {
    constexpr int across = keys / 32;
    static_assert(queries * across <= block_threads);
    if (threadIdx.x >= queries * across) return;
    int query = first_query + (int)threadIdx.x / across, key = first_key + (int)threadIdx.x % across * 32;
    auto first = (uint64_t)((work.head() * work.queries + query) * work.keys + key);
    lk_random stream = work.stream.resolve();
    uint64_t bits = 0;
#pragma unroll 1
    for (unsigned drawn = 0; drawn < first % 4 + 32; drawn += 4) {
      lk_random_block block = lk_random_block_at(stream, (first + drawn) / 4);
      for (unsigned i = 0; i < 4; i++)
        bits |= (uint64_t)LK_RANDOM_KEEPS(block.word[i], work.threshold) << (drawn + i);
    }
    words[threadIdx.x] = (uint32_t)(bits >> first % 4);
  }

  /* Returns the factor by which dropout multiplies a weight. */
  template <int queries, int keys>
  __device__ float factor(const Attention &work, unsigned query, unsigned key) const {
    return words[query % queries * (keys / 32) + key % keys / 32] >> key % 32 & 1U ? work.kept : 0;
  }
};

/* A stage holds one tile of each of two matrices: keys and values, or queries and the result's gradient. */
template <int width> struct Stage {
  Tile<width> first, second;
  Statistics statistics[tile_rows];
  Survivors survivors;
};

/* A lean kernel has no code for masks and dropout, which frees registers. Its scale is positive, so it can
 * take the bare products as scores, and leave the scale to the exponent's own multiplication. */
template <int head_width, bool lean> struct Variant : Attention {
  static constexpr int width = head_width;
  static constexpr bool is_lean = lean;
  static constexpr int stages = width == narrow_head ? 3 : 2; /* what fits the shared memory of every card */

  __device__ bool masks() const { return !lean && p.mask.data; }
  __device__ bool drops() const { return !lean && has_dropout; }
  __device__ float steepness() const { return lean ? scale * log2_of_e : log2_of_e; }
};

/* Launches kernel_for(variant), with a block for every block_rows of `rows` in each head. */
template <typename Choose>
lk_status launch_attention(lk_device *device, const lk_attention_arguments &p, int64_t rows,
                           Choose kernel_for) {
  double dropout = p.options.dropout;
  Attention work = {p,
                    (int)p.queries,
                    (int)p.keys,
                    (int)LK_CEIL_DIV(rows, block_rows),
                    (float)p.options.scale,
                    dropout > 0,
                    dropout < 1 ? (uint32_t)(dropout * 0x1p32) : 0,
                    dropout < 1 ? (float)(1 / (1 - dropout)) : 0,
                    {}};
  if (work.has_dropout) LK_TRY(random_stream(p.stream, &work.stream));
  int64_t blocks = lk_shape_product(&p.batch, 0, p.batch.ndim) * work.blocks_per_head;
  auto run = [&](auto variant) {
    using Work = decltype(variant);
    return launch<Work::stages * sizeof(Stage<Work::width>)>(device, kernel_for(variant), blocks, variant);
  };
  if (LK_MAX(p.width, p.value_width) > narrow_head) return run(Variant<wide_head, false>{work});
  if (p.mask.data || work.has_dropout || !(work.scale > 0)) return run(Variant<narrow_head, false>{work});
  return run(Variant<narrow_head, true>{work});
}

__device__ inline int first_row_of_warp() { return (int)threadIdx.x / warp_threads * fragment_rows; }
__device__ inline int first_row_of_product() {
  return first_row_of_warp() / rows_of_product() * rows_of_product();
}

/* This gives the query and the key of each cell of a warp's scores. The rows are keys if `transposed`. */
template <int count, bool transposed> struct Patch {
  int first_query, first_key;

  __device__ int query(Cell cell) const { return first_query + (transposed ? cell.column() : cell.row()); }
  __device__ int key(Cell cell) const { return first_key + (transposed ? cell.row() : cell.column()); }
  __device__ int last_key() const { return first_key + (transposed ? fragment_rows : count) - 1; }

  /* Turns products into scores. Only patches on the diagonal or the edge test each cell. */
  template <typename Work>
  __device__ __forceinline__ void score(const Work &work, Sums<count> &products) const {
    if (!Work::is_lean) each_cell<count>([&](Cell cell) { products[cell] *= work.scale; });
    if (work.masks()) {
      int64_t mask_offset = work.offset_of(work.p.mask);
      each_cell<count>(
          [&](Cell cell) { products[cell] += masking(work, mask_offset, query(cell), key(cell)); });
    }
    if (last_key() < work.keys_before(first_query + 1)) return;
    each_cell<count>([&](Cell cell) {
      if (key(cell) >= work.keys_before(query(cell) + 1)) products[cell] = -INFINITY;
    });
  }

  static __device__ float masking(const Attention &work, int64_t offset, int query, int key) {
    const lk_attention_operand &mask = work.p.mask;
    if (query >= work.queries || key >= work.keys) return 0;
    offset += query * mask.row_stride + key * mask.column_stride;
    if (work.p.mask_is_bool) return ((const uint8_t *)mask.data)[offset] ? 0 : -INFINITY;
    return ((const float *)mask.data)[offset];
  }
};

/* Calls compute(stage, first) for the tiles of two matrices from `begin` to `end`, while the next ones load.
 * prepare(stage, first) fills the rest of a stage, and start() runs while the first ones load. */
template <typename Work, typename Prepare, typename Start, typename Compute>
__device__ __forceinline__ void each_tile(const Matrix &a, const Matrix &b, int begin, int end,
                                          Prepare prepare, Start start, Compute compute) {
  constexpr int stage_count = Work::stages;
  auto *stages = (Stage<Work::width> *)requested_memory();
  __shared__ Matrix sources[2]; /* the registers are better spent on sums */
  if (threadIdx.x == 0) {
    sources[0] = a;
    sources[1] = b;
  }
  auto fetch = [&](int stage, int first, const Matrix &from_first, const Matrix &from_second) {
    if (first < end) {
      stages[stage].first.start_fetch(from_first, first);
      stages[stage].second.start_fetch(from_second, first);
      prepare(stages[stage], first);
    }
    commit_copies();
  };
#pragma unroll 1
  for (int stage = 0; stage < stage_count - 1; stage++) fetch(stage, begin + stage * tile_rows, a, b);
  start();
#pragma unroll 1
  for (int first = begin, stage = 0, vacant = stage_count - 1; first < end; first += tile_rows) {
    finish_copies<stage_count - 2>();
    __syncthreads(); /* this tile has arrived, and all are done with the last */
    fetch(vacant, first + (stage_count - 1) * tile_rows, sources[0], sources[1]);
    compute(stages[stage], first);
    vacant = stage;
    stage = stage + 1 < stage_count ? stage + 1 : 0;
  }
}

/* Does the same over the keys and values that this block's queries can see. */
template <typename Work, typename Start, typename Compute>
__device__ __forceinline__ void each_key_tile(const Work &work, Start start, Compute compute) {
  Matrix keys = work.matrix(work.p.key, work.keys, work.p.width);
  Matrix values = work.matrix(work.p.value, work.keys, work.p.value_width);
  int first_query = work.first_query();
  auto prepare = [&](Stage<Work::width> &stage, int first) {
    if (work.drops()) stage.survivors.template draw<block_rows, tile_rows>(work, first_query, first);
  };
  each_tile<Work>(keys, values, 0, work.keys_before(LK_MIN(first_query + block_rows, work.queries)), prepare,
                  start, compute);
}

/* Returns how many keys are visible to the queries whose products are made together with this thread's. */
__device__ inline int keys_in_sight(const Attention &work) {
  int first = work.first_query() + first_row_of_product();
  return first < work.queries ? work.keys_before(first + rows_of_product()) : 0;
}

} // namespace lk
