/* A fragment is a matrix of 16 rows that a warp holds in registers, for the tensor cores. Thread t has rows t
 * / 4 and t / 4 + 8, which are its two halves. Of every 8 columns it has column 2 (t % 4) and the next. */
#pragma once

#include "backends/cuda/kernels/instructions.cuh"
#include "backends/cuda/kernels/pack.cuh"
#include "backends/cuda/kernels/team.cuh"

namespace lk {

constexpr int fragment_rows = 16;

__device__ inline int thread_in_warp() { return (int)threadIdx.x % warp_threads; }
__device__ inline int row_of_half(int half) { return thread_in_warp() / 4 + 8 * half; }
__device__ inline int first_own_column() { return thread_in_warp() % 4 * 2; }

/* Merges the values of the four threads that share a row. The whole warp must call this. */
template <typename Merge> __device__ float across_row(float value, Merge merge) {
  for (int distance = 1; distance < 4; distance *= 2)
    value = merge(value, lk_float_from_bits(__shfl_xor_sync(~0U, lk_float_to_bits(value), distance)));
  return value;
}

__device__ inline float row_sum(float share) {
  return across_row(share, [](float a, float b) { return a + b; });
}

/* A cell is one of a thread's elements. */
struct Cell {
  int index;

  __device__ int half() const { return index / 2 % 2; }
  __device__ int row() const { return row_of_half(half()); }
  __device__ int column() const { return index / 4 * 8 + first_own_column() + index % 2; }
};

template <int columns, int step = 1, typename Visit> __device__ __forceinline__ void each_cell(Visit visit) {
#pragma unroll
  for (int index = 0; index < columns / 2; index += step) visit(Cell{index});
}

/* Visits the first cell of each two neighbours. */
template <int columns, typename Visit> __device__ __forceinline__ void each_pair(Visit visit) {
  each_cell<columns, 2>(visit);
}

/* A Matrix is rows of bfloat16 in global memory. The width, the stride and the address are multiples of a
 * pack. */
struct Matrix {
  uint16_t *data;
  int64_t stride;
  int rows, width;

  __device__ bool has(int row, int column) const { return row < rows && column < width; }
  __device__ uint16_t *at(int row, int column) const { return data + row * stride + column; }
};

/* A Factor is the left side of a product, in bfloat16. */
template <int columns> struct Factor {
  uint32_t pairs[columns / 16][4];

  __device__ uint32_t &pair(Cell cell) { return pairs[cell.index / 8][cell.index / 2 % 4]; }
  __device__ float operator[](Cell cell) { return half_of_pair(pair(cell), cell.index % 2); }

  /* Loads zeros for whatever lies past the matrix's edges. */
  __device__ __forceinline__ void load(const Matrix &from, int first_row) {
    each_pair<columns>([&](Cell cell) {
      int row = first_row + cell.row();
      pair(cell) = from.has(row, cell.column()) ? *(const uint32_t *)from.at(row, cell.column()) : 0;
    });
  }
};

/* This holds the result of a product, in float32. */
template <int columns> struct Sums {
  float cells[columns / 8][4];

  __device__ float &operator[](Cell cell) { return cells[cell.index / 4][cell.index % 4]; }

  __device__ __forceinline__ Factor<columns> rounded() {
    Factor<columns> factor;
    each_pair<columns>(
        [&](Cell cell) { factor.pair(cell) = bfloat16_pair((*this)[cell], (*this)[{cell.index + 1}]); });
    return factor;
  }

  __device__ __forceinline__ void store(const Matrix &to, int first_row, float scale) {
    each_pair<columns>([&](Cell cell) {
      int row = first_row + cell.row();
      if (!to.has(row, cell.column())) return;
      *(uint32_t *)to.at(row, cell.column()) =
          bfloat16_pair((*this)[cell] * scale, (*this)[{cell.index + 1}] * scale);
    });
  }
};

constexpr int tile_rows = 64, panel_columns = 64;

/* A Tile is the right side of a product: rows in shared memory, cut into panels. The packs of each row of a
 * panel are permuted, which puts 8 rows in different banks. It is the layout that PTX calls the 128-byte
 * swizzle. */
template <int width> struct alignas(1024) Tile {
  uint16_t panels[width / panel_columns][tile_rows][panel_columns];

  __device__ uint16_t *pack_at(unsigned row, unsigned column) const {
    return (uint16_t *)&panels[column / panel_columns][row][column % panel_columns ^ row % 8 * 8];
  }

  /* The whole block starts to copy a matrix's rows from `first`, with zeros past its edges. */
  __device__ __forceinline__ void start_fetch(Matrix from, int first) {
    constexpr int threads_across = width / 8, rows_at_once = block_threads / threads_across;
    int row = (int)threadIdx.x / threads_across, column = (int)threadIdx.x % threads_across * 8;
    const uint16_t *source = from.at(first + row, column);
    uint16_t *destination = pack_at(row, column);
#pragma unroll
    for (int done = 0; done < tile_rows; done += rows_at_once, source += rows_at_once * from.stride)
      start_copy(destination + done * panel_columns, source, from.has(first + row + done, column));
  }
};

/* The threads that hold this many rows make each product together. */
__device__ inline int rows_of_product() { return has_warpgroups() ? 4 * fragment_rows : fragment_rows; }

/* Starts out = left[16, width] times the transpose of `count` of the tile's rows. */
template <int count, int width>
__device__ __forceinline__ void start_times_transpose(Sums<count> &out, const Factor<width> &left,
                                                      const Tile<width> &right, int first_row) {
  if (has_warpgroups()) {
    begin_products();
#pragma unroll
    for (int k = 0; k < width; k += 16) {
      start_group_product<count, false>(out.cells, left.pairs[k / 16],
                                        &right.panels[k / panel_columns][first_row][k % panel_columns],
                                        k > 0);
    }
    return commit_products();
  }
  int row = thread_in_warp() % 8 + thread_in_warp() / 16 * 8, column = thread_in_warp() / 8 % 2 * 8;
  out = {};
#pragma unroll
  for (int k = 0; k < width / 16; k++) {
    const uint16_t *corner = right.pack_at(row, 16 * k + column) + first_row * panel_columns;
#pragma unroll
    for (int n = 0; n < count / 16; n++) {
      uint32_t b[4] = {};
      load_matrices(b, corner + 16 * n * panel_columns);
      multiply_add(out.cells[2 * n], left.pairs[k], b[0], b[1]);
      multiply_add(out.cells[2 * n + 1], left.pairs[k], b[2], b[3]);
    }
  }
}

/* Starts to add left[16, count] times `count` of the tile's rows. */
template <int count, int width>
__device__ __forceinline__ void start_adding_product(Sums<width> &out, const Factor<count> &left,
                                                     const Tile<width> &right, int first_row) {
  if (has_warpgroups()) {
    each_cell<width>([&](Cell cell) { pin(out[cell]); });
    begin_products();
#pragma unroll
    for (int k = 0; k < count; k += 16) {
#pragma unroll
      for (int n = 0; n < width; n += panel_columns) {
        start_group_product<panel_columns, true>(out.cells + n / 8, left.pairs[k / 16],
                                                 right.panels[n / panel_columns][first_row + k], true);
      }
    }
    return commit_products();
  }
  int row = thread_in_warp() % 16, column = thread_in_warp() / 16 * 8;
#pragma unroll
  for (int n = 0; n < width / 16; n++) {
    const uint16_t *corner = right.pack_at(row, 16 * n + column) + first_row * panel_columns;
#pragma unroll
    for (int k = 0; k < count / 16; k++) {
      uint32_t b[4] = {};
      load_matrices_transposed(b, corner + 16 * k * panel_columns);
      multiply_add(out.cells[2 * n], left.pairs[k], b[0], b[1]);
      multiply_add(out.cells[2 * n + 1], left.pairs[k], b[2], b[3]);
    }
  }
}

/* Waits for the product that writes `out`, after which `later` more were started. */
template <int later = 0, int columns> __device__ __forceinline__ void finish_product(Sums<columns> &out) {
  wait_for_products<later>();
  each_cell<columns>([&](Cell cell) { pin(out[cell]); });
}

} // namespace lk
