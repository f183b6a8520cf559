#include "tensor/reduce.h"

#include "backends/cpu/element.h"
#include "ops/formulas/support.h"

/* Columns are reduced a tile at a time, and a long row a piece at a time. Neither depends on the thread
 * count. */
enum { TILE = 256, LEAST_PIECE = 1 << 14, MOST_PIECES = 256 };

static int64_t tiles_of(const lk_reduce_arguments *reduce) { return LK_CEIL_DIV(reduce->inner, TILE); }

static lk_status over_tiles(const lk_reduce_arguments *reduce, lk_cpu_range body) {
  lk_cpu_parallel(reduce->outer * tiles_of(reduce), reduce->outer * reduce->size * reduce->inner / 2, body,
                  reduce);
  return LK_OK;
}

/* Columns [first, first + width) of one outer index. */
typedef struct tile {
  const T *input;
  int64_t first_output, width;
} tile;

static inline tile tile_at(const lk_reduce_arguments *reduce, int64_t index) {
  int64_t outer = index / tiles_of(reduce), first = index % tiles_of(reduce) * TILE;
  return (tile){(const T *)reduce->input + outer * reduce->size * reduce->inner + first,
                outer * reduce->inner + first, LK_MIN(TILE, reduce->inner - first)};
}

static inline T divided(Wide sum, const lk_reduce_arguments *reduce) {
  return reduce->divisor == 1 ? (T)sum : (T)((double)sum / reduce->divisor);
}

/* Four at a time, so that the sums are loaded and stored less often. */
__attribute__((always_inline)) static inline void add_rows(Wide *restrict sums, tile part, int64_t count,
                                                           int64_t stride) {
  const T *row = part.input;
  for (; count >= 4; count -= 4, row += 4 * stride) {
    for (int64_t j = 0; j < part.width; j++)
      sums[j] = sums[j] + row[j] + row[stride + j] + row[2 * stride + j] + row[3 * stride + j];
  }
  for (; count > 0; count--, row += stride) {
    for (int64_t j = 0; j < part.width; j++) sums[j] += row[j];
  }
}

LK_VECTORISED static void sum_tiles(const void *context, int64_t first, int64_t end) {
  const lk_reduce_arguments *reduce = context;
  for (int64_t index = first; index < end; index++) {
    tile part = tile_at(reduce, index);
    Wide sums[TILE];
    for (int64_t j = 0; j < part.width; j++) sums[j] = 0;
    if (reduce->inner == 1)
      sums[0] = lk_cpu_sum(part.input, reduce->size);
    else
      add_rows(sums, part, reduce->size, reduce->inner);
    for (int64_t j = 0; j < part.width; j++)
      ((T *)reduce->output)[part.first_output + j] = divided(sums[j], reduce);
  }
}

typedef struct long_row {
  const T *input;
  int64_t size, piece;
  Wide *sums;
} long_row;

LK_VECTORISED static void sum_pieces(const void *context, int64_t first, int64_t end) {
  const long_row *row = context;
  for (int64_t i = first; i < end; i++) {
    row->sums[i] = lk_cpu_sum(row->input + i * row->piece, LK_MIN(row->piece, row->size - i * row->piece));
  }
}

static lk_status sum(lk_device *device, const void *arguments) {
  (void)device;
  const lk_reduce_arguments *reduce = arguments;
  if (reduce->outer * reduce->inner > 1 || reduce->size <= LEAST_PIECE) return over_tiles(reduce, sum_tiles);
  Wide sums[MOST_PIECES], total = 0;
  long_row row = {reduce->input, reduce->size, LK_MAX(LEAST_PIECE, LK_CEIL_DIV(reduce->size, MOST_PIECES)),
                  sums};
  int64_t pieces = LK_CEIL_DIV(row.size, row.piece);
  lk_cpu_parallel(pieces, row.size / 2, sum_pieces, &row);
  for (int64_t i = 0; i < pieces; i++) total += sums[i];
  *(T *)reduce->output = divided(total, reduce);
  return LK_OK;
}
LK_CPU_KERNEL("sum", sum);

LK_VECTORISED static void multiply_tiles(const void *context, int64_t first, int64_t end) {
  const lk_reduce_arguments *reduce = context;
  for (int64_t index = first; index < end; index++) {
    tile part = tile_at(reduce, index);
    Wide products[TILE];
    for (int64_t j = 0; j < part.width; j++) products[j] = 1;
    for (int64_t i = 0; i < reduce->size; i++) {
      for (int64_t j = 0; j < part.width; j++) products[j] *= part.input[i * reduce->inner + j];
    }
    for (int64_t j = 0; j < part.width; j++) ((T *)reduce->output)[part.first_output + j] = (T)products[j];
  }
}

static lk_status prod(lk_device *device, const void *arguments) {
  (void)device;
  return over_tiles(arguments, multiply_tiles);
}
LK_CPU_KERNEL("prod", prod);

/* A NaN beats every number, and nothing beats a NaN. */
static inline bool beats(T value, T best, bool greatest) {
  return !LK_IS_NAN(best) && !(greatest ? value <= best : value >= best);
}

/* `count` rows of `width`, `stride` apart. */
__attribute__((always_inline)) static inline void choose(const T *input, int64_t count, int64_t stride,
                                                         int64_t width, bool greatest, T *best,
                                                         int64_t *positions) {
  for (int64_t j = 0; j < width; j++) {
    best[j] = input[j];
    positions[j] = 0;
  }
  for (int64_t i = 1; i < count; i++) {
#pragma omp simd
    for (int64_t j = 0; j < width; j++) {
      T value = input[i * stride + j];
      bool wins = beats(value, best[j], greatest);
      best[j] = wins ? value : best[j];
      positions[j] = wins ? i : positions[j];
    }
  }
}

/* A row is chosen from as columns of lanes, and then across the lanes and what is left over. */
__attribute__((always_inline)) static inline void choose_in_row(const T *row, int64_t size, bool greatest,
                                                                T *best, int64_t *positions) {
  int64_t whole = size / LK_LANES, winner = 0;
  if (whole > 0) choose(row, whole, LK_LANES, LK_LANES, greatest, best, positions);
  for (int64_t lane = 0; lane < LK_LANES && whole > 0; lane++) {
    int64_t at = positions[lane] * LK_LANES + lane;
    if (at < winner ? !beats(row[winner], row[at], greatest) : beats(row[at], row[winner], greatest))
      winner = at;
  }
  for (int64_t at = whole * LK_LANES; at < size; at++)
    winner = beats(row[at], row[winner], greatest) ? at : winner;
  best[0] = row[winner];
  positions[0] = winner;
}

__attribute__((always_inline)) static inline void choose_tiles(const lk_reduce_arguments *reduce,
                                                               int64_t first, int64_t end, bool greatest) {
  for (int64_t index = first; index < end; index++) {
    tile part = tile_at(reduce, index);
    T best[TILE];
    int64_t positions[TILE];
    if (reduce->inner == 1)
      choose_in_row(part.input, reduce->size, greatest, best, positions);
    else
      choose(part.input, reduce->size, reduce->inner, part.width, greatest, best, positions);
    for (int64_t j = 0; j < part.width; j++) {
      ((T *)reduce->output)[part.first_output + j] = best[j];
      if (reduce->positions) reduce->positions[part.first_output + j] = positions[j];
    }
  }
}

LK_VECTORISED static void greatest_tiles(const void *context, int64_t first, int64_t end) {
  choose_tiles(context, first, end, true);
}

LK_VECTORISED static void least_tiles(const void *context, int64_t first, int64_t end) {
  choose_tiles(context, first, end, false);
}

static lk_status max(lk_device *device, const void *arguments) {
  (void)device;
  return over_tiles(arguments, greatest_tiles);
}
LK_CPU_KERNEL("max", max);

static lk_status min(lk_device *device, const void *arguments) {
  (void)device;
  return over_tiles(arguments, least_tiles);
}
LK_CPU_KERNEL("min", min);
