/* The ways in which a rank ends, and the record of its progress that others read if it is killed. */
#include "world/world.h"

#include "capture/capture.h"
#include "comm/progress.h"
#include "rendezvous/bridge.h"
#include "watchdog/failure.h"
#include "watchdog/fault.h"

lk_status lk_job_finish(void) {
  LK_TRY(lk_capture_interrupt("the script ended"));
  lk_faults_finish();
  LK_TRY(lk_works_finish());
  return lk_progress_finish();
}

void lk_job_abort(void) { lk_progress_abort(); }

bool lk_job_report_failure(const char *report) { return lk_failure_report(report); }

void lk_job_note_step(int64_t steps, const lk_site *site) {
  lk_trail *own = &lk_job_own_status()->trail;
  lk_trail_note_step(own, steps, site);
  lk_bridge_note_trail(own);
}
