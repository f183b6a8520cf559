#include "comm/epoch.h"

#include "comm/history.h"
#include "comm/progress.h"

#include <stdio.h>

static uint32_t current;
static bool typed;
static _Atomic uint64_t failures;
static struct {
  bool any;
  uint32_t epoch;
  char reason[128];
} cancelled;

uint32_t lk_job_epoch(void) { return current; }

bool lk_job_is_typed(void) { return typed; }

void lk_job_set_epoch(uint32_t epoch, bool is_typed) {
  current = epoch;
  typed = is_typed;
}

void lk_job_cancel(uint32_t epoch, const char *reason) {
  cancelled.any = true;
  cancelled.epoch = epoch;
  snprintf(cancelled.reason, sizeof cancelled.reason, "%s", reason);
  lk_error_set("%s", reason);
  lk_progress_break_epoch(epoch);
}

lk_status lk_job_check_cancelled(void) {
  return cancelled.any && cancelled.epoch == current ? LK_FAIL(LK_ERROR_COMM, "%s", cancelled.reason) : LK_OK;
}

lk_status lk_job_check_epoch(void) {
  lk_wait wait;
  uint32_t waiting_in = 0;
  LK_TRY(lk_job_check_cancelled());
  if (!typed || !lk_job_current_wait(&wait, &waiting_in) || waiting_in != current) return LK_OK;
  lk_job_count_failure();
  return LK_FAIL(LK_ERROR_COMM, "this rank is still waiting in %s, so it cannot start another call",
                 wait.call);
}

uint64_t lk_job_failure_count(void) { return atomic_load(&failures); }

void lk_job_count_failure(void) { atomic_fetch_add(&failures, 1); }

void lk_job_describe_last_call(lk_text *text) {
  char recent[LK_RECENT_CALLS][256] = {0};
  lk_history_describe(recent);
  int last = LK_RECENT_CALLS - 1;
  while (last > 0 && !recent[last][0]) last--;
  lk_text_add(text, "%s", recent[last]);
}
