#include "store/table.h"

#include "base/heap.h"
#include "base/threads.h"

static const double longest_pause_seconds = 0.02;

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
  for (int64_t attempt = 0;; attempt++) {
    LK_TRY(lk_store_ask(store, &(lk_store_request){LK_STORE_GET, key}, value));
    if (value->data || lk_clock_now() >= deadline) return LK_OK;
    lk_clock_back_off(attempt, longest_pause_seconds);
  }
}
