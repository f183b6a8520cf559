#include "watchdog/failure.h"

#include "job/blame.h"
#include "job/job.h"
#include "job/messages.h"
#include "rendezvous/bridge.h"

static atomic_bool job_is_ending;

static bool send_failure(const char *report, int blamed) {
  atomic_store(&lk_job_own_status()->blames, blamed + 1);
  lk_bridge_report_failure(report);
  return lk_launcher_report_failure(report);
}

void lk_failure_end_job(void) {
  if (lk_job_is_launched() && !atomic_exchange(&job_is_ending, true))
    send_failure(lk_error_message(), lk_blame_find(lk_error_message()));
}

bool lk_failure_report(const char *report) {
  int blamed = lk_blame_find(report);
  bool reported = atomic_exchange(&job_is_ending, true);
  /* The first report stands. If this one blames another rank, the caller must print it. */
  if (reported && blamed + 1 != atomic_load(&lk_job_own_status()->blames)) return false;
  return send_failure(report, blamed);
}
