#include "kernels/search.h"
#include "backends/cpu/element.h"

static void search_range(const void *context, int64_t first, int64_t end) {
  const lk_search_arguments *p = context;
  for (int64_t i = first; i < end; i++) {
    const T *row = (const T *)p->sorted + i / p->count * p->columns, value = ((const T *)p->values)[i];
    int64_t low = 0, high = p->columns;
    while (low < high) {
      int64_t middle = (low + high) / 2;
      bool is_later = LK_GOES_AFTER(value, row[middle], p->after_equals);
      low = is_later ? middle + 1 : low;
      high = is_later ? high : middle;
    }
    p->places[i] = low;
  }
}

static lk_status search(lk_device *device, const void *arguments) {
  (void)device;
  const lk_search_arguments *p = arguments;
  lk_cpu_parallel(p->rows * p->count, 16 * p->rows * p->count, search_range, p);
  return LK_OK;
}
LK_CPU_KERNEL("search", search);
