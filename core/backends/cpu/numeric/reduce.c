#include "tensor/reduce.h"

#include "backends/cpu/numeric/buffer.h"
#include "kernels/formulas/support.h"

/* Columns are reduced a tile at a time, and a long row a piece at a time. Neither depends on the thread
 * count. */
enum { TILE = 256, LEAST_PIECE = 1 << 14, MOST_PIECES = 256 };

/* Registers a kernel for T, and for the narrower dtypes that widen to T. */
#if defined(LK_ELEMENT_INT64)
#define REDUCING_KERNEL(name, function) \
  LK_CPU_KERNEL(name, function);        \
  LK_KERNEL(name, LK_BOOL, function);   \
  LK_KERNEL(name, LK_UINT8, function);  \
  LK_KERNEL(name, LK_INT32, function)
#elif defined(LK_ELEMENT_FLOAT32)
#define REDUCING_KERNEL(name, function)  \
  LK_CPU_KERNEL(name, function);         \
  LK_KERNEL(name, LK_FLOAT16, function); \
  LK_KERNEL(name, LK_BFLOAT16, function)
#else
#define REDUCING_KERNEL LK_CPU_KERNEL
#endif

static int64_t tiles_of(const lk_reduce_arguments *reduce) { return LK_CEIL_DIV(reduce->inner, TILE); }

static lk_status over_tiles(const lk_reduce_arguments *reduce, lk_cpu_range body) {
  lk_cpu_parallel(reduce->outer * tiles_of(reduce), reduce->outer * reduce->size * reduce->inner / 2, body,
                  reduce);
  return LK_OK;
}

/* A tile is columns [first, first + width) of one outer index. Its start counts elements of the input. */
typedef struct tile {
  int64_t start, first_output, width;
} tile;

static inline tile tile_at(const lk_reduce_arguments *reduce, int64_t index) {
  int64_t outer = index / tiles_of(reduce), first = index % tiles_of(reduce) * TILE;
  return (tile){outer * reduce->size * reduce->inner + first, outer * reduce->inner + first,
                LK_MIN(TILE, reduce->inner - first)};
}

/* A block is some rows of a tile, as T. */
typedef struct block {
  const T *rows;
  int64_t count, stride;
} block;

enum { BUFFERED = 8 * TILE };

/* Gives the rows from `first` up to `end` where they lie. For a narrower dtype, it converts as many as the
 * buffer holds. */
static inline block block_at(const lk_reduce_arguments *reduce, tile part, int64_t first, int64_t end,
                             T buffer[BUFFERED]) {
  int64_t start = part.start + first * reduce->inner;
  if (reduce->dtype == LK_ELEMENT)
    return (block){(const T *)reduce->input + start, end - first, reduce->inner};
  int64_t size = lk_dtype_size(reduce->dtype), count = LK_MIN(end - first, BUFFERED / part.width);
  int64_t rows_in_a_run = part.width == reduce->inner ? count : 1;
  int64_t row = 0;
  do {
    lk_cpu_load(buffer + row * part.width, (const char *)reduce->input + (start + row * reduce->inner) * size,
                reduce->dtype, size, rows_in_a_run * part.width);
    row += rows_in_a_run;
  } while (row < count);
  return (block){buffer, count, part.width};
}

static inline T divided(Wide sum, const lk_reduce_arguments *reduce) {
  return reduce->divisor == 1 ? (T)sum : (T)((double)sum / reduce->divisor);
}

/* This adds four at a time, so that the sums are loaded and stored less often. */
__attribute__((always_inline)) static inline void add_rows(Wide *restrict sums, block some, int64_t width) {
  const T *row = some.rows;
  int64_t count = some.count, stride = some.stride;
  for (; count >= 4; count -= 4, row += 4 * stride) {
    for (int64_t j = 0; j < width; j++)
      sums[j] = sums[j] + row[j] + row[stride + j] + row[2 * stride + j] + row[3 * stride + j];
  }
  for (; count > 0; count--, row += stride) {
    for (int64_t j = 0; j < width; j++) sums[j] += row[j];
  }
}

__attribute__((always_inline)) static inline void sum_tile(const lk_reduce_arguments *reduce, tile part,
                                                           int64_t first, int64_t end, Wide *restrict sums) {
  T buffer[BUFFERED];
  for (int64_t j = 0; j < part.width; j++) sums[j] = 0;
  for (block some; first < end; first += some.count) {
    some = block_at(reduce, part, first, end, buffer);
    if (reduce->inner == 1)
      sums[0] += lk_cpu_sum(some.rows, some.count);
    else
      add_rows(sums, some, part.width);
  }
}

LK_VECTORISED static void sum_tiles(const void *context, int64_t first, int64_t end) {
  const lk_reduce_arguments *reduce = context;
  for (int64_t index = first; index < end; index++) {
    tile part = tile_at(reduce, index);
    Wide sums[TILE];
    sum_tile(reduce, part, 0, reduce->size, sums);
    for (int64_t j = 0; j < part.width; j++)
      ((T *)reduce->output)[part.first_output + j] = divided(sums[j], reduce);
  }
}

typedef struct long_row {
  const lk_reduce_arguments *reduce;
  int64_t piece;
  Wide *sums;
} long_row;

LK_VECTORISED static void sum_pieces(const void *context, int64_t first, int64_t end) {
  const long_row *row = context;
  for (int64_t i = first; i < end; i++) {
    sum_tile(row->reduce, (tile){.width = 1}, i * row->piece, LK_MIN((i + 1) * row->piece, row->reduce->size),
             &row->sums[i]);
  }
}

static lk_status sum(lk_device *device, const void *arguments) {
  (void)device;
  const lk_reduce_arguments *reduce = arguments;
  if (reduce->outer * reduce->inner > 1 || reduce->size <= LEAST_PIECE) return over_tiles(reduce, sum_tiles);
  Wide sums[MOST_PIECES], total = 0;
  long_row row = {reduce, LK_MAX(LEAST_PIECE, LK_CEIL_DIV(reduce->size, MOST_PIECES)), sums};
  int64_t pieces = LK_CEIL_DIV(reduce->size, row.piece);
  lk_cpu_parallel(pieces, reduce->size / 2, sum_pieces, &row);
  for (int64_t i = 0; i < pieces; i++) total += sums[i];
  *(T *)reduce->output = divided(total, reduce);
  return LK_OK;
}
REDUCING_KERNEL("sum", sum);

LK_VECTORISED static void multiply_tiles(const void *context, int64_t first, int64_t end) {
  const lk_reduce_arguments *reduce = context;
  for (int64_t index = first; index < end; index++) {
    tile part = tile_at(reduce, index);
    Wide products[TILE];
    for (int64_t j = 0; j < part.width; j++) products[j] = 1;
    T buffer[BUFFERED];
    for (int64_t done = 0; done < reduce->size;) {
      block some = block_at(reduce, part, done, reduce->size, buffer);
      for (int64_t i = 0; i < some.count; i++) {
        for (int64_t j = 0; j < part.width; j++) products[j] *= some.rows[i * some.stride + j];
      }
      done += some.count;
    }
    for (int64_t j = 0; j < part.width; j++) ((T *)reduce->output)[part.first_output + j] = (T)products[j];
  }
}

static lk_status prod(lk_device *device, const void *arguments) {
  (void)device;
  return over_tiles(arguments, multiply_tiles);
}
REDUCING_KERNEL("prod", prod);

/* A NaN beats every number, and nothing beats a NaN. */
static inline bool beats(T value, T best, bool greatest) {
  return !LK_IS_NAN(best) && !(greatest ? value <= best : value >= best);
}

/* The input has `count` rows of `width` elements, which are `stride` apart. */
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

/* A row is first treated as columns of lanes. The choice is then made among the lanes and the elements that
 * are left over. */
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
    T buffer[BUFFERED], best[TILE], found[TILE];
    int64_t positions[TILE], found_at[TILE], done = 0;
    do {
      block some = block_at(reduce, part, done, reduce->size, buffer);
      if (reduce->inner == 1)
        choose_in_row(some.rows, some.count, greatest, found, found_at);
      else
        choose(some.rows, some.count, some.stride, part.width, greatest, found, found_at);
      for (int64_t j = 0; j < part.width; j++) {
        if (done > 0 && !beats(found[j], best[j], greatest)) continue;
        best[j] = found[j];
        positions[j] = done + found_at[j];
      }
      done += some.count;
    } while (done < reduce->size);
    int64_t size = lk_dtype_size(reduce->dtype);
    lk_cpu_store((char *)reduce->output + part.first_output * size, reduce->dtype, size, best, part.width);
    for (int64_t j = 0; reduce->positions && j < part.width; j++)
      reduce->positions[part.first_output + j] = positions[j];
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
REDUCING_KERNEL("max", max);

static lk_status min(lk_device *device, const void *arguments) {
  (void)device;
  return over_tiles(arguments, least_tiles);
}
REDUCING_KERNEL("min", min);
