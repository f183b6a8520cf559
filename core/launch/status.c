#include "job/messages.h"
#include "launch/supervisor.h"
#include "watchdog/report.h"

enum { POLL_MS = 20 };

static void print_once_answered(uv_timer_t *timer) {
  lk_supervisor *job = timer->data;
  lk_snapshot *snapshot = &job->attempt->snapshot;
  lk_snapshot_refresh(snapshot, job->attempt->head);
  if (!lk_snapshot_is_complete(snapshot)) return;
  uv_timer_stop(timer);
  char report[LK_ERROR_CAPACITY];
  lk_text text = lk_text_over(report, sizeof report);
  lk_report_status(snapshot, &text);
  lk_console_say(&job->console, "%s", report);
}

void lk_supervisor_show_status(lk_supervisor *job) {
  if (!job->attempt || job->attempt->running == 0 || uv_is_active((uv_handle_t *)&job->status_poll)) return;
  lk_snapshot_refresh(&job->attempt->snapshot, job->attempt->head);
  lk_snapshot_expect_answers(&job->attempt->snapshot);
  lk_processes_order(job, LK_ORDER_ASK);
  uv_timer_start(&job->status_poll, print_once_answered, POLL_MS, POLL_MS);
}
