#include "kernels/create.h"
#include "backends/cpu/element.h"

static lk_status arange(lk_device *device, const void *arguments) {
  (void)device;
  const lk_arange_arguments *range = arguments;
  T *output = range->output;
  for (int64_t i = 0; i < range->count; i++) {
#ifdef LK_ELEMENT_INT64
    output[i] = range->start.as.integer + i * range->step.as.integer;
#else
    output[i] = (T)(range->start.as.real + (double)i * range->step.as.real);
#endif
  }
  return LK_OK;
}
LK_CPU_KERNEL("arange", arange);
