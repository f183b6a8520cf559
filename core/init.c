#include "runtime.h"

#include "backends/cpu/cpu.h"
#include "backends/shm/shm.h"
#include "ops/registry.h"

lk_status lk_init(void) {
  lk_cpu_register();
  lk_shm_register();
  LK_TRY(lk_registry_start());
  LK_TRY(lk_thread_count_set(LK_MIN(lk_thread_count(), LK_MAX_THREADS)));
  lk_device *cpu = NULL;
  LK_TRY(lk_device_open(LK_DEVICE_CPU, 0, &cpu));
  return lk_job_join();
}
