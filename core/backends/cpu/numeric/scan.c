#include "kernels/scan.h"
#include "backends/cpu/element.h"

/* Columns are scanned side by side, a tile at a time. */
enum { TILE = 256 };

__attribute__((always_inline)) static inline void scan_columns(const lk_scan_arguments *p, int64_t at,
                                                               int64_t width, bool multiplies) {
  const T *input = p->input;
  T *output = p->output;
  int64_t size = p->size, step = p->reversed ? -p->inner : p->inner;
  if (p->reversed) at += (size - 1) * p->inner;
  Wide totals[TILE];
  for (int64_t j = 0; j < width; j++) totals[j] = multiplies;
  for (int64_t i = 0; i < size; i++, at += step) {
    for (int64_t j = 0; j < width; j++) {
      totals[j] = multiplies ? totals[j] * input[at + j] : totals[j] + input[at + j];
      output[at + j] = (T)totals[j];
    }
  }
}

__attribute__((always_inline)) static inline void scan_tiles(const lk_scan_arguments *p, int64_t first,
                                                             int64_t end, bool multiplies) {
  int64_t tiles = LK_CEIL_DIV(p->inner, TILE);
  for (int64_t index = first; index < end; index++) {
    int64_t column = index % tiles * TILE, at = index / tiles * p->size * p->inner + column;
    if (p->inner == 1) /* a constant width keeps the total in a register */
      scan_columns(p, at, 1, multiplies);
    else
      scan_columns(p, at, LK_MIN(TILE, p->inner - column), multiplies);
  }
}

#define SCAN(name, multiplies)                                                                              \
  LK_VECTORISED static void name##_tiles(const void *context, int64_t first, int64_t end) {                 \
    scan_tiles(context, first, end, multiplies);                                                            \
  }                                                                                                         \
  static lk_status name(lk_device *device, const void *arguments) {                                         \
    (void)device;                                                                                           \
    const lk_scan_arguments *p = arguments;                                                                 \
    lk_cpu_parallel(p->outer *LK_CEIL_DIV(p->inner, TILE), p->outer * p->size * p->inner, name##_tiles, p); \
    return LK_OK;                                                                                           \
  }                                                                                                         \
  LK_CPU_KERNEL(#name, name)

SCAN(cumsum, false);
SCAN(cumprod, true);
