#include "kernels/means.h"
#include "backends/cpu/cpu.h"

static lk_status record(lk_device *device, const void *arguments) {
  (void)device;
  lk_means_record(arguments);
  return LK_OK;
}
LK_KERNEL("means_record", LK_FLOAT64, record);

static lk_status judge(lk_device *device, const void *arguments) {
  (void)device;
  lk_means_judge(arguments);
  return LK_OK;
}
LK_KERNEL("means_judge", LK_FLOAT64, judge);
