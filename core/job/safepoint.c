#include "job/safepoint.h"

#include "base/embedder.h"
#include "job/futex.h"
#include "job/job.h"

static atomic_bool requested;

void lk_safepoint_request(void) {
  atomic_store(&requested, true);
  lk_futex_wake(lk_job_own_status());
}

bool lk_safepoint_is_requested(void) { return atomic_load(&requested); }

void lk_safepoint_clear(void) { atomic_store(&requested, false); }

lk_status lk_safepoint_run(void) {
  if (!lk_safepoint_is_requested() || !lk_embedder_get()->safepoint) return LK_OK;
  lk_safepoint_clear();
  return lk_embedder_get()->safepoint();
}
