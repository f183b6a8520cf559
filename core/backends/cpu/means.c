#include "kernels/means.h"
#include "backends/cpu/cpu.h"

static lk_status record(lk_device *device, const void *arguments) {
  (void)device;
  lk_means_record(arguments);
  return LK_OK;
}
LK_KERNEL("means_record", LK_FLOAT64, record);

static lk_status check(lk_device *device, const void *arguments) {
  (void)device;
  lk_means_check(arguments);
  return LK_OK;
}
LK_KERNEL("means_check", LK_FLOAT64, check);
