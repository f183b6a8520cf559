#include "launch/supervisor.h"

#include "comm/control.h"

enum { POLL_MS = 20 };

static void print_once_answered(uv_timer_t *timer) {
  lk_supervisor *job = timer->data;
  lk_survey *survey = &job->attempt->survey;
  lk_survey_refresh(survey, job->attempt->head);
  if (!lk_survey_is_complete(survey)) return;
  uv_timer_stop(timer);
  char report[LK_ERROR_CAPACITY];
  lk_text text = lk_text_over(report, sizeof report);
  lk_text_add(&text, "where the ranks are:");
  lk_survey_describe_ranks(survey, NULL, &text);
  lk_survey_describe_recent_calls(survey, &text);
  lk_console_say(&job->console, "%s", report);
}

void lk_supervisor_show_status(lk_supervisor *job) {
  if (!job->attempt || job->attempt->running == 0 || uv_is_active((uv_handle_t *)&job->status_poll)) return;
  lk_survey_refresh(&job->attempt->survey, job->attempt->head);
  lk_survey_expect_answers(&job->attempt->survey);
  lk_processes_order(job, LK_ORDER_ASK);
  uv_timer_start(&job->status_poll, print_once_answered, POLL_MS, POLL_MS);
}
