/* These functions order work between streams, and between a stream and the host. */
#include "device/alarm.h"

#include "base/threads.h"
#include "device/capturing.h"

#include <string.h>

static const double spin_seconds = 2e-3, nap_seconds = 50e-6;
static lk_wait_callback wait_callback;
static bool (*launch_test)(const lk_device *device);
static lk_fault_handler fault_handler;
static int in_wait_callback;

void lk_device_set_wait_callback(lk_wait_callback callback, bool (*is_launching)(const lk_device *device)) {
  wait_callback = callback;
  launch_test = is_launching;
}

bool lk_device_is_launching(const lk_device *device) { return launch_test && launch_test(device); }

void lk_device_set_fault_handler(lk_fault_handler handler) { fault_handler = handler; }

static lk_status call_wait_callback(double seconds_waited) {
  in_wait_callback++;
  lk_status status = wait_callback(seconds_waited);
  in_wait_callback--;
  return status;
}

static lk_status query(lk_device *device, lk_event *event, bool *passed) {
  static bool handling;
  lk_status status = device->table->event_query(device, event, passed);
  if (status == LK_OK || !*passed || !fault_handler || handling) return status;
  handling = true;
  fault_handler(device, status);
  handling = false;
  return status;
}

lk_status lk_event_await(lk_device *device, lk_event *event) {
  if (!device->table->host_memory) LK_TRY(lk_capture_refuse("wait for the GPU"));
  for (double start = lk_clock_now();;) {
    bool passed = false;
    LK_TRY(query(device, event, &passed));
    double waited = lk_clock_now() - start;
    /* The callback runs even once the event has passed, because mismatched collectives can finish with wrong
     * data. */
    if (wait_callback && !device->table->host_memory) LK_TRY(call_wait_callback(passed ? 0 : waited));
    if (passed) return LK_OK;
    if (waited > spin_seconds) lk_clock_sleep(nap_seconds);
  }
}

lk_status lk_stream_follow(lk_device *waiter_device, lk_stream *waiter, lk_device *source_device,
                           lk_stream *source) {
  const lk_device_table *table = source_device->table;
  lk_event *event = NULL;
  LK_TRY(table->event_create(source_device, &event));
  lk_status status = table->event_record(source_device, event, source);
  if (status == LK_OK) status = table->stream_wait(waiter_device, waiter, event);
  table->event_destroy(source_device, event);
  return status;
}

lk_status lk_device_copy(lk_device *to_device, void *to, lk_device *from_device, const void *from,
                         size_t bytes) {
  if (bytes == 0) return LK_OK;
  /* The prompt can run inside the wait callback. The copy would be queued behind whatever is stuck, and might
   * take the staging memory of the one that is waiting. */
  if (in_wait_callback && from_device->table->host_memory != to_device->table->host_memory) {
    return LK_FAIL(LK_ERROR_DEVICE, "this rank is in the middle of a wait for its GPU, so nothing can be "
                                    "copied to or from there until that ends");
  }
  if (lk_is_capturing() && to_device->table->host_memory && !from_device->table->host_memory) {
    return lk_capture_refuse("read a tensor on the host, since a replay runs no Lua; return the tensor, "
                             "and read it outside");
  }
  if (from_device->table->host_memory) return to_device->table->upload(to_device, to, from, bytes);
  if (to_device->table->host_memory) return from_device->table->download(from_device, to, from, bytes);
  LK_TRY(lk_stream_follow(to_device, to_device->compute, from_device, from_device->compute));
  LK_TRY(to_device->table->copy_from_peer(to_device, to, from_device, from, bytes));
  /* The source may be freed and reused at once, so its stream must not run ahead of the copy. */
  return lk_stream_follow(from_device, from_device->compute, to_device, to_device->compute);
}
