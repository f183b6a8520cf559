/* Devices, and the settings of the whole process. */
#include "api/api.h"

#include "base/random.h"
#include "base/threads.h"

lk_api_status lk_api_manual_seed(uint64_t seed) {
  LK_ENTER();
  lk_random_set_state((lk_random){.seed = seed});
  return LK_OK;
}

lk_api_status lk_api_thread_count_set(int64_t count) {
  LK_ENTER();
  return lk_thread_count_set(count);
}

lk_api_status lk_api_device_get(const char *name, lk_device **out) {
  LK_ENTER();
  LK_REQUIRE_GIVEN(name);
  LK_REQUIRE_GIVEN(out);
  return lk_device_get(name, out);
}

lk_device *lk_api_device_cpu(void) {
  LK_ENTER_OR(NULL);
  return lk_device_cpu();
}

lk_api_status lk_api_device_count(const char *type, int *count) {
  LK_ENTER();
  LK_REQUIRE_GIVEN(type);
  LK_REQUIRE_GIVEN(count);
  return lk_device_count(type, count);
}

lk_api_status lk_api_device_synchronize(lk_device *device) {
  LK_ENTER();
  return lk_device_synchronize(device);
}

const char *lk_api_device_name(const lk_device *device) { return device ? device->name : NULL; }

int lk_api_device_index(const lk_device *device) { return device ? device->index : -1; }

void *lk_api_device_stream(const lk_device *device) {
  return device && !device->table->host_memory ? device->compute : NULL;
}
