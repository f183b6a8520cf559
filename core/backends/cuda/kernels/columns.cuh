/* Sums down the columns of a dense matrix. A team takes a pack of columns. When there are too few of those to
 * fill the GPU, the rows are dealt out into pieces, and a second launch adds the pieces' results. */
#pragma once

#include "backends/cuda/kernels/pack.cuh"
#include "backends/cuda/kernels/team.cuh"

namespace lk {

struct Columns {
  int64_t rows, count, pieces;
  Teams teams;
  double *partials; /* [pieces, sums, count], when there are several pieces */
};

template <typename Terms> __global__ void column_kernel(Terms terms, Columns columns) {
  using T = typename Terms::Value;
  Teams teams = columns.teams;
  int64_t piece = blockIdx.x % columns.pieces,
          first = teams.team(blockIdx.x / columns.pieces) * Pack<T>::lanes;
  int64_t rows = first < columns.count ? columns.rows : 0;
  double totals[Terms::sums][Pack<T>::lanes] = {};
  for (int64_t row = piece * teams.size + teams.member(); row < rows; row += columns.pieces * teams.size) {
    Pack<T> packs[Terms::sums];
    terms.load(row, first, packs);
#pragma unroll
    for (int sum = 0; sum < Terms::sums; sum++)
      each_lane<T>([&](int lane) { totals[sum][lane] += packs[sum].lane[lane]; });
  }
#pragma unroll
  for (int sum = 0; sum < Terms::sums; sum++) {
    each_lane<T>([&](int lane) {
      double total = teams.sum(totals[sum][lane]);
      if (first + lane >= columns.count || teams.member() != 0) return;
      if (columns.pieces == 1)
        terms.finish(sum, first + lane, total);
      else
        columns.partials[(piece * Terms::sums + sum) * columns.count + first + lane] = total;
    });
  }
}

template <typename Terms> __global__ void column_pieces_kernel(Terms terms, Columns columns) {
  Teams teams = columns.teams;
  int64_t results = Terms::sums * columns.count, result = teams.team(blockIdx.x);
  double total = 0;
  for (int64_t piece = teams.member(); result < results && piece < columns.pieces; piece += teams.size)
    total += columns.partials[piece * results + result];
  total = teams.sum(total);
  if (result < results && teams.member() == 0)
    terms.finish((int)(result / columns.count), result % columns.count, total);
}

template <typename Terms> lk_status add_pieces(lk_device *device, const Terms &terms, Columns columns) {
  int64_t results = Terms::sums * columns.count;
  columns.teams =
      Teams::for_columns(columns.pieces, LK_MIN(results, 8)); /* few side by side make more blocks */
  return launch(device, column_pieces_kernel<Terms>, columns.teams.blocks_for(results), terms, columns);
}

/* Terms says what is summed: `sums` matrices of the type `Value`. load(row, first, packs) gives a pack of
 * each, and finish(sum, column, total) stores a result. */
template <typename Terms>
lk_status sum_columns(lk_device *device, const Terms &terms, int64_t rows, int64_t count) {
  constexpr int64_t lanes = Pack<typename Terms::Value>::lanes, least_thread_share = 16;
  static_assert(enough_blocks * warp_threads * lanes * Terms::sums * sizeof(double) <=
                LK_CUDA_WORKSPACE_BYTES);
  int64_t packs = LK_CEIL_DIV(count, lanes);
  Teams teams = Teams::for_columns(rows, packs);
  int64_t blocks = teams.blocks_for(packs);
  int64_t pieces = LK_MAX(1, LK_MIN(enough_blocks / blocks, rows / (teams.size * least_thread_share)));
  Columns columns = {rows, count, pieces, teams, (double *)lk_cuda_context_of(device)->workspace};
  LK_TRY(launch(device, column_kernel<Terms>, blocks * pieces, terms, columns));
  return pieces == 1 ? LK_OK : add_pieces(device, terms, columns);
}

} // namespace lk
