/* Matrices of 16 rows that a warp holds in registers, for the tensor cores. Thread t has rows t / 4 and
 * t / 4 + 8, which are its two halves. Of every 8 columns it has 2 (t % 4) and the next. */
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

/* One of a thread's elements. */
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

/* Rows of bfloat16 in global memory. The width, the stride and the address are multiples of a pack. */
struct Matrix {
  uint16_t *data;
  int64_t stride;
  int rows, width;

  __device__ bool has(int row, int column) const { return row < rows && column < width; }
  __device__ uint16_t *at(int row, int column) const { return data + row * stride + column; }
};

/* The left side of a product, in bfloat16. */
template <int columns> struct Factor {
  uint32_t pairs[columns / 16][4];

  __device__ uint32_t &pair(Cell cell) { return pairs[cell.index / 8][cell.index / 2 % 4]; }
  __device__ float operator[](Cell cell) { return half_of_pair(pair(cell), cell.index % 2); }

  /* With zeros past the matrix's edges. */
  __device__ __forceinline__ void load(const Matrix &from, int first_row) {
    each_pair<columns>([&](Cell cell) {
      int row = first_row + cell.row();
      pair(cell) = from.has(row, cell.column()) ? *(const uint32_t *)from.at(row, cell.column()) : 0;
    });
  }
};

/* The result of a product, in float32. */
template <int columns> struct Sums {
  float cells[columns / 8][4] = {};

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

/* The right side of a product: rows in shared memory. The padding puts 8 rows in different banks. */
template <int width> using TileRow = uint16_t[width + 8];

/* The whole block starts to copy a matrix's rows from `first`, with zeros past its edges. */
template <int width, int rows>
__device__ __forceinline__ void start_fetch(TileRow<width> (&tile)[rows], Matrix from, int first) {
  constexpr int threads_across = width / 8;
  int column = (int)threadIdx.x % threads_across * 8;
#pragma unroll 1 /* unrolled, it keeps every address in registers */
  for (int done = 0; done < rows; done += block_threads / threads_across) {
    int row = done + (int)threadIdx.x / threads_across;
    bool present = from.has(first + row, column);
    start_copy(&tile[row][column], present ? from.at(first + row, column) : from.data, present);
  }
}

/* left[16, width] times the transpose of right[count, width]. */
template <int count, int width>
__device__ __forceinline__ Sums<count> times_transpose(const Factor<width> &left,
                                                       const TileRow<width> *right) {
  int row = thread_in_warp() % 8 + thread_in_warp() / 16 * 8, column = thread_in_warp() / 8 % 2 * 8;
  Sums<count> out;
#pragma unroll
  for (int k = 0; k < width / 16; k++) {
#pragma unroll
    for (int n = 0; n < count / 16; n++) {
      uint32_t b[4] = {};
      load_matrices(b, &right[16 * n + row][16 * k + column]);
      multiply_add(out.cells[2 * n], left.pairs[k], b[0], b[1]);
      multiply_add(out.cells[2 * n + 1], left.pairs[k], b[2], b[3]);
    }
  }
  return out;
}

/* Adds left[16, count] times right[count, width]. */
template <int count, int width>
__device__ __forceinline__ void add_product(Sums<width> &out, const Factor<count> &left,
                                            const TileRow<width> *right) {
  int row = thread_in_warp() % 16, column = thread_in_warp() / 16 * 8;
#pragma unroll
  for (int k = 0; k < count / 16; k++) {
#pragma unroll
    for (int n = 0; n < width / 16; n++) {
      uint32_t b[4] = {};
      load_matrices_transposed(b, &right[16 * k + row][16 * n + column]);
      multiply_add(out.cells[2 * n], left.pairs[k], b[0], b[1]);
      multiply_add(out.cells[2 * n + 1], left.pairs[k], b[2], b[3]);
    }
  }
}

} // namespace lk
