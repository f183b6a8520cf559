#include "comm/watch.h"

#include "base/threads.h"
#include "comm/control.h"
#include "comm/history.h"
#include "comm/progress.h"
#include "comm/survey.h"

#include <pthread.h>
#include <string.h>

static const double default_slow_after = 30, timeout_memory_seconds = 2;

static lk_survey survey;
static pthread_mutex_t locating = PTHREAD_MUTEX_INITIALIZER;
static void (*locator)(lk_text *place);

void lk_watch_set_locator(void (*locate)(lk_text *place)) {
  pthread_mutex_lock(&locating);
  locator = locate;
  pthread_mutex_unlock(&locating);
}

void lk_watch_ask(void) {
  lk_activity_edit()->questions++;
  lk_activity_publish();
}

void lk_watch_locate_script(lk_text *place) {
  pthread_mutex_lock(&locating);
  if (locator) locator(place);
  pthread_mutex_unlock(&locating);
  if (place->length == 0) lk_text_add(place, "running");
}

static void locate(lk_text *place) {
  if (lk_survey_is_waiting(&survey, lk_job_rank()))
    lk_text_add(place, "in %s", survey.ranks[lk_job_rank()].wait.call);
  else if (survey.ranks[lk_job_rank()].shell.held)
    lk_text_add(place, "held for a prompt");
  else
    lk_watch_locate_script(place);
}

static void answer_questions(void) {
  static uint32_t answered;
  uint32_t asked = 0;
  for (int rank = 0; rank < survey.size; rank++) asked += survey.ranks[rank].questions;
  if (asked == answered) return;
  answered = asked;

  lk_facts fresh = {0};
  lk_text place = lk_text_over(fresh.place, sizeof fresh.place);
  locate(&place);
  lk_history_describe(fresh.recent);
  lk_facts *own = lk_activity_edit();
  memcpy(own->place, fresh.place, sizeof own->place);
  memcpy(own->recent, fresh.recent, sizeof own->recent);
  if (own->wait.timed_out && lk_clock_now() > own->wait.since + timeout_memory_seconds)
    own->wait = (lk_wait){0};
  own->answers++;
  lk_activity_publish();
}

static void set_telling(lk_telling telling) {
  lk_wait *own = &lk_activity_edit()->wait;
  if (own->number != 0) own->telling = telling;
  lk_activity_publish();
}

/* Of several ranks that begin to tell at once, the lowest goes on. */
static bool another_tells(int below) {
  for (int rank = 0; rank < survey.size; rank++) {
    if (!lk_job_is_local(rank)) continue; /* each host has a reader of its own */
    lk_telling telling = lk_survey_is_waiting(&survey, rank) ? survey.ranks[rank].wait.telling : LK_UNTOLD;
    if (telling == LK_TOLD || (telling == LK_TELLING && rank < below)) return true;
  }
  return false;
}

static void tell(double seconds) {
  char report[LK_ERROR_CAPACITY];
  lk_text text = lk_text_over(report, sizeof report);
  lk_text_add(&text, "still waiting after %g s for ", seconds);
  lk_survey_name_late_ranks(&survey, lk_job_rank(), &text);
  lk_text_add(&text, " (the timeout is %g s):", lk_job_timeout());
  lk_survey_describe_ranks(&survey, NULL, &text);
  lk_control_notice("%s", report);
}

/* One report covers every rank, so the others mark theirs as told. */
static void report_slow_wait(void) {
  const lk_wait *wait = &survey.ranks[lk_job_rank()].wait;
  double given = lk_job()->settings.diagnosis.slow_after, slow_after = given > 0 ? given : default_slow_after;
  if (wait->number == 0 || wait->telling == LK_TOLD || lk_survey_any_is_held(&survey)) return;
  if (another_tells(0)) {
    set_telling(LK_TOLD);
  } else if (wait->telling == LK_UNTOLD) {
    double now = lk_clock_now(), since = LK_MAX(wait->since, atomic_load(&lk_job()->resumed_at));
    if (now < since + slow_after || another_tells(survey.size)) return;
    set_telling(LK_TELLING);
    lk_survey_expect_answers(&survey);
    lk_watch_ask();
  } else if (lk_survey_is_complete(&survey) && !another_tells(lk_job_rank())) {
    set_telling(LK_TOLD);
    tell(slow_after);
  }
}

static bool any_has_finished(void) {
  for (int rank = 0; rank < survey.size; rank++) {
    if (survey.states[rank] == LK_RANK_FINISHED) return true;
  }
  return false;
}

void lk_watch_tick(void) {
  lk_survey_refresh(&survey, lk_job());
  answer_questions();
  report_slow_wait();
  bool deadlocked = survey.ranks[lk_job_rank()].wait.cycle == LK_CYCLE_CERTAIN;
  if (any_has_finished() && !deadlocked) lk_progress_check_deserted();
}
