#include "kernels/multinomial.h"
#include "backends/cpu/cpu.h"

static void pick_range(const void *context, int64_t first, int64_t end) {
  const lk_pick_arguments *p = context;
  for (int64_t draw = first; draw < end; draw++) p->picks[draw] = lk_pick(p, draw);
}

static lk_status pick(lk_device *device, const void *arguments) {
  (void)device;
  const lk_pick_arguments *p = arguments;
  lk_cpu_parallel(p->rows * p->count, 16 * p->rows * p->count, pick_range, p);
  return LK_OK;
}
LK_KERNEL("pick", LK_FLOAT64, pick);
