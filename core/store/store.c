#include "store/table.h"

#include "base/heap.h"
#include "base/threads.h"

static const double first_pause_seconds = 200e-6, last_pause_seconds = 0.02;

void lk_store_close(lk_store *store) {
  if (store) store->close(store);
}

lk_status lk_store_ask(lk_store *store, const lk_store_request *request, lk_bytes *value) {
  LK_AUTO_FREE char *encoded = NULL;
  size_t length = 0;
  LK_TRY(lk_request_encode(request, &encoded, &length));
  return store->ask(store, (lk_bytes){encoded, length}, value);
}

lk_status lk_store_await(lk_store *store, lk_bytes key, double deadline, lk_bytes *value) {
  for (double pause = first_pause_seconds;; pause = LK_MIN(2 * pause, last_pause_seconds)) {
    LK_TRY(lk_store_ask(store, &(lk_store_request){LK_STORE_GET, key}, value));
    if (value->data || lk_clock_now() >= deadline) return LK_OK;
    lk_clock_sleep(pause);
  }
}
