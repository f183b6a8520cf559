/* Each thread takes whole planes, so a backward may scatter into them. */
#include "kernels/pooling.h"
#include "backends/cpu/element.h"

#include <string.h>

typedef lk_pooling_arguments arguments;

/* This holds one plane of the input, and the place `at` in the output and the positions that is being worked
 * on. */
typedef struct plane {
  T *input, *output;
  int64_t *positions, at;
} plane;

static int64_t input_area(const lk_pooling *p) { return p->rows.input * p->columns.input; }
static int64_t output_area(const lk_pooling *p) { return p->rows.output * p->columns.output; }

static plane plane_at(const arguments *p, int64_t index) {
  return (plane){(T *)p->input + index * input_area(&p->sizes), p->output, p->positions,
                 index * output_area(&p->sizes)};
}

static inline int beats(T value, T best) { return (value > best) | (value != value); }

/* Which value is larger is unpredictable, so it must not be a branch. */
static inline void keep_larger(T value, int64_t at, T *best, int64_t *position) {
  int64_t wins = beats(value, *best);
  T larger = value > *best ? value : *best;
  *best = value != value ? value : larger;
  *position ^= (*position ^ at) & -wins;
}

/* A strip is some neighbouring columns of the output, whose windows are found once for all rows. */
enum { STRIP_COLUMNS = 128 };
typedef struct strip {
  int64_t first, count;
  lk_window_span windows[STRIP_COLUMNS];
} strip;

typedef void (*row_function)(const lk_pooling *sizes, plane p, int64_t row, const strip *columns);

static inline void each_row(const arguments *given, int64_t first, int64_t end, row_function function) {
  const lk_pooling sizes = given->sizes;
  strip columns;
  for (columns.first = 0; columns.first < sizes.columns.output; columns.first += STRIP_COLUMNS) {
    columns.count = LK_MIN(STRIP_COLUMNS, sizes.columns.output - columns.first);
    for (int64_t i = 0; i < columns.count; i++)
      columns.windows[i] = lk_pooling_window(&sizes, &sizes.columns, columns.first + i);
    for (int64_t index = first; index < end; index++) {
      plane p = plane_at(given, index);
      p.at += columns.first;
      for (int64_t row = 0; row < sizes.rows.output; row++, p.at += sizes.columns.output)
        function(&sizes, p, row, &columns);
    }
  }
}

static void max_of_row(const lk_pooling *sizes, plane p, int64_t row, const strip *columns) {
  lk_window_span ys = lk_pooling_window(sizes, &sizes->rows, row);
  int64_t width = sizes->columns.input, down = sizes->rows.dilation, across = sizes->columns.dilation;
  for (int64_t i = 0; i < columns->count; i++) {
    lk_window_span xs = columns->windows[i];
    int64_t position = ys.first < ys.end && xs.first < xs.end ? ys.first * width + xs.first : -1;
    T best = -INFINITY;
    for (int64_t y = ys.first; y < ys.end; y += down) {
      for (int64_t at = y * width + xs.first; at < y * width + xs.end; at += across)
        keep_larger(p.input[at], at, &best, &position);
    }
    p.output[p.at + i] = best;
    p.positions[p.at + i] = position;
  }
}

static bool takes_pairs(const lk_axis *axis) {
  return axis->taps == 2 && axis->stride == 2 && axis->padding == 0 && axis->dilation == 1 &&
         2 * axis->output <= axis->input;
}

/* Pools a constant number of 2 x 2 windows. Their corners are numbered narrowly, so that more fit in a
 * vector. */
__attribute__((always_inline)) static inline void max_of_run(plane p, int64_t width, int64_t row,
                                                             int64_t column, const int count) {
  int64_t origin = 2 * (row * width + column);
  const T *upper = p.input + origin, *lower = upper + width;
#pragma omp simd
  for (int64_t i = 0; i < count; i++) {
    T best = upper[2 * i], second = upper[2 * i + 1], third = lower[2 * i], fourth = lower[2 * i + 1];
    int corner = beats(second, best);
    best = corner ? second : best;
    corner = beats(third, best) ? 2 : corner;
    best = corner == 2 ? third : best;
    corner = beats(fourth, best) ? 3 : corner;
    p.output[p.at + column + i] = corner == 3 ? fourth : best;
    p.positions[p.at + column + i] = origin + 2 * i + (corner & 1) + (width & -(int64_t)(corner >> 1));
  }
}

/* A row's last run overlaps the one before, which costs less than finishing it a window at a time. */
__attribute__((always_inline)) static inline void max_by_runs(const lk_pooling *sizes, plane p,
                                                              const int count) {
  int64_t columns = sizes->columns.output;
  for (int64_t row = 0; row < sizes->rows.output; row++, p.at += columns) {
    for (int64_t column = 0; column < columns; column += count)
      max_of_run(p, sizes->columns.input, row, LK_MIN(column, columns - count), count);
  }
}

LK_VECTORISED static void max_of_squares(const void *context, int64_t first, int64_t end) {
  const lk_pooling sizes = ((const arguments *)context)->sizes;
  for (int64_t index = first; index < end; index++) {
    plane p = plane_at(context, index);
    if (sizes.columns.output >= 8)
      max_by_runs(&sizes, p, 8);
    else if (sizes.columns.output >= 4)
      max_by_runs(&sizes, p, 4);
    else
      max_by_runs(&sizes, p, 1);
  }
}

static void max_of_planes(const void *context, int64_t first, int64_t end) {
  const lk_pooling *sizes = &((const arguments *)context)->sizes;
  if (takes_pairs(&sizes->rows) && takes_pairs(&sizes->columns))
    max_of_squares(context, first, end);
  else
    each_row(context, first, end, max_of_row);
}

static void scatter_to_maxima(const void *context, int64_t first, int64_t end) {
  const lk_pooling sizes = ((const arguments *)context)->sizes;
  for (int64_t index = first; index < end; index++) {
    plane p = plane_at(context, index);
    memset(p.input, 0, (size_t)input_area(&sizes) * sizeof(T));
    for (int64_t i = 0; i < output_area(&sizes); i++) {
      if (p.positions[p.at + i] >= 0) p.input[p.positions[p.at + i]] += p.output[p.at + i];
    }
  }
}

static void average_row(const lk_pooling *sizes, plane p, int64_t row, const strip *columns) {
  lk_window_span ys = lk_pooling_window(sizes, &sizes->rows, row);
  for (int64_t i = 0; i < columns->count; i++) {
    lk_window_span xs = columns->windows[i];
    Wide sum = 0;
    for (int64_t y = ys.first; y < ys.end; y++) {
      Wide line = 0;
      for (int64_t x = xs.first; x < xs.end; x++) line += p.input[y * sizes->columns.input + x];
      sum += line;
    }
    p.output[p.at + i] = (T)(sum / lk_pooling_divisor(sizes, row, columns->first + i));
  }
}

static void average_planes(const void *context, int64_t first, int64_t end) {
  each_row(context, first, end, average_row);
}

static void spread_row(const lk_pooling *sizes, plane p, int64_t row, const strip *columns) {
  lk_window_span ys = lk_pooling_window(sizes, &sizes->rows, row);
  for (int64_t i = 0; i < columns->count; i++) {
    lk_window_span xs = columns->windows[i];
    T share = (T)(p.output[p.at + i] / lk_pooling_divisor(sizes, row, columns->first + i));
    for (int64_t y = ys.first; y < ys.end; y++) {
      for (int64_t x = xs.first; x < xs.end; x++) p.input[y * sizes->columns.input + x] += share;
    }
  }
}

static void spread_over_windows(const void *context, int64_t first, int64_t end) {
  const arguments *p = context;
  memset(plane_at(p, first).input, 0, (size_t)((end - first) * input_area(&p->sizes)) * sizeof(T));
  each_row(p, first, end, spread_row);
}

#define POOLING_KERNEL(name, body)                                                                        \
  static lk_status name(lk_device *device, const void *given) {                                           \
    (void)device;                                                                                         \
    const lk_pooling *sizes = &((const arguments *)given)->sizes;                                         \
    lk_cpu_parallel(sizes->planes, sizes->planes *(input_area(sizes) + output_area(sizes)), body, given); \
    return LK_OK;                                                                                         \
  }                                                                                                       \
  LK_CPU_KERNEL(#name, name)

POOLING_KERNEL(max_pool, max_of_planes);
POOLING_KERNEL(max_pool_backward, scatter_to_maxima);
POOLING_KERNEL(average_pool, average_planes);
POOLING_KERNEL(average_pool_backward, spread_over_windows);
