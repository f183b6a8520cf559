/* A merge sort of positions, with a thread for each. It finds its place in a first, short run by counting,
 * and in each longer one by searching the run that joins its own. A run keeps only the `count` that are
 * wanted, so the work of a top-k halves with each pass. */
#include "backends/cuda/kernels/launch.cuh"
#include "kernels/sort.h"
#include "tensor/layout.h"

#include <utility>

namespace lk {
namespace {

constexpr int64_t first_width = 32;

/* These are the sorted runs of each row, packed. Each stands for `width` columns. */
struct Runs {
  int64_t width, kept, per_row;
  int64_t *positions;

  static Runs of(const lk_sort_arguments &p, int64_t width, int64_t *scratch) {
    int64_t kept = LK_MIN(width, p.count);
    int64_t per_row = p.columns / width * kept + LK_MIN(p.columns % width, p.count);
    return {width, kept, per_row, width >= p.columns ? p.positions : scratch};
  }

  __device__ void place(int64_t row, int64_t run, int64_t rank, int64_t position) const {
    if (rank < kept) positions[row * per_row + run * kept + rank] = position;
  }
};

template <typename T> __device__ bool precedes(const T *row, int64_t a, int64_t b, bool descending) {
  return a < b ? !LK_SORTS_BEFORE(row[b], row[a], descending) : LK_SORTS_BEFORE(row[a], row[b], descending);
}

template <typename T> __global__ void first_runs_kernel(lk_sort_arguments p, Runs runs) {
  int64_t row = thread_in_grid() / p.columns, position = thread_in_grid() % p.columns;
  if (row >= p.rows) return;
  const T *values = (const T *)p.input + row * p.columns;
  int64_t run = position / first_width, end = LK_MIN((run + 1) * first_width, p.columns), rank = 0;
  for (int64_t other = run * first_width; other < end; other++)
    rank += precedes(values, other, position, p.descending);
  runs.place(row, run, rank, position);
}

template <typename T> __global__ void merge_kernel(lk_sort_arguments p, Runs from, Runs to) {
  int64_t row = thread_in_grid() / from.per_row, slot = thread_in_grid() % from.per_row;
  if (row >= p.rows) return;
  const T *values = (const T *)p.input + row * p.columns;
  const int64_t *positions = from.positions + row * from.per_row;
  int64_t run = slot / from.kept, position = positions[slot], partner = (run ^ 1) * from.kept;
  int64_t low = partner, high = LK_MIN(partner + from.kept, from.per_row);
  while (low < high) {
    int64_t middle = (low + high) / 2;
    if (precedes(values, positions[middle], position, p.descending))
      low = middle + 1;
    else
      high = middle;
  }
  to.place(row, run / 2, slot % from.kept + low - partner, position);
}

template <typename T> lk_status sort(lk_device *device, const void *arguments) {
  const auto &p = *(const lk_sort_arguments *)arguments;
  int64_t slots = p.columns > first_width ? p.rows * Runs::of(p, first_width, nullptr).per_row : 0;
  lk_shape shape = {2, {2, slots}};
  LK_AUTO lk_tensor *scratch = nullptr;
  LK_TRY(lk_tensor_new(&shape, LK_INT64, device, &scratch));
  int64_t *current = (int64_t *)lk_tensor_data(scratch), *spare = current + slots;

  Runs runs = Runs::of(p, first_width, current);
  LK_TRY(launch(device, first_runs_kernel<T>, blocks_for(p.rows * p.columns), p, runs));
  while (runs.width < p.columns) {
    std::swap(current, spare);
    Runs merged = Runs::of(p, 2 * runs.width, current);
    LK_TRY(launch(device, merge_kernel<T>, blocks_for(p.rows * runs.per_row), p, runs, merged));
    runs = merged;
  }
  return LK_OK;
}
LK_CUDA_NUMERIC_KERNEL("sort", sort);

} // namespace
} // namespace lk
