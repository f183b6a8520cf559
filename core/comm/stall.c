#include "comm/stall.h"

#include "base/threads.h"
#include "comm/blame.h"
#include "comm/cycle.h"
#include "comm/lane.h"
#include "comm/watch.h"

#include <string.h>

static const double look_seconds = 0.02, farewell_seconds = 0.5;

static lk_survey survey;
static uint32_t wait_count;
static double last_excuse;
static struct {
  bool published, timed_out;
  double last_look;
  bool saw_cycle, cycle[LK_MAX_RANKS];
  double certain_since;
  lk_lane *lane;
} stall;
static char deadlock_report[LK_ERROR_CAPACITY];

void lk_stall_end(void) {
  if (!stall.published) return;
  lk_wait *own = &lk_activity_edit()->wait, left = {0};
  if (stall.timed_out) {
    left = (lk_wait){.since = lk_clock_now(), .all_arrived = own->all_arrived, .timed_out = true};
    memcpy(left.call, own->call, sizeof left.call);
    memcpy(left.awaited, own->awaited, sizeof left.awaited);
  }
  *own = left;
  lk_activity_publish();
  memset(&stall, 0, sizeof stall);
}

void lk_stall_excuse(void) {
  last_excuse = lk_clock_now();
  lk_stall_end();
}

bool lk_stall_is_deadlock(void) { return stall.certain_since > 0; }

static void describe(const lk_lane *lane, uint64_t sequence, const lk_descriptor *call, lk_wait *wait) {
  const lk_board *board = &lane->board;
  lk_text text = lk_text_over(wait->call, sizeof wait->call);
  lk_descriptor_describe(call, &text);
  uint32_t group = lk_history_id(lane, sequence).group;
  if (group > 0) lk_text_add(&text, ", in group %u", group);
  wait->all_arrived = true;
  for (int member = 0; member < board->size; member++) {
    if (member == board->index || lk_board_entry(board, member, sequence)) continue;
    wait->awaited[board->ranks[member]] = true;
    wait->all_arrived = false;
  }
  for (int member = 0; member < board->size && wait->all_arrived; member++)
    wait->awaited[board->ranks[member]] = true;
}

static void describe_oldest_unverified(const lk_lane *lane, lk_wait *wait) {
  describe(lane, lane->verified, lk_board_entry(&lane->board, lane->board.index, lane->verified), wait);
}

void lk_stall_describe(const lk_lane *lane, const lk_work *work, lk_wait *wait) {
  const lk_past_call *stuck = lane ? NULL : lk_history_find_blockage().stuck;
  const lk_work *shown = work || !lane ? work : lane->first;
  *wait = (lk_wait){.call = "its work on the GPU", .all_arrived = true};
  if (stuck)
    describe(stuck->lane, stuck->sequence, &stuck->call, wait);
  else if (shown)
    describe(lane, shown->sequence, &shown->call, wait);
  else if (lane && lane->verified < lane->posted)
    describe_oldest_unverified(lane, wait);
  wait->all_arrived = wait->all_arrived || (shown && atomic_load(&shown->finished));
}

static bool same_needs(const lk_wait *a, const lk_wait *b) {
  return a->needed.group == b->needed.group && a->needed.epoch == b->needed.epoch &&
         a->needed.sender == b->needed.sender && a->needed.receiver == b->needed.receiver &&
         a->needed.sequence == b->needed.sequence && memcmp(a->needs, b->needs, sizeof a->needs) == 0;
}

/* Others' claims name a wait by its number, so one with other needs gets another. */
static void publish(lk_wait *wait, double since) {
  lk_wait *own = &lk_activity_edit()->wait;
  if (!stall.published || (stall.certain_since == 0 && !same_needs(own, wait))) {
    wait_count++;
    stall.saw_cycle = false;
  }
  wait->number = wait_count;
  wait->since = LK_MAX(stall.published ? own->since : since, last_excuse);
  wait->telling = own->telling;
  wait->cycle = stall.certain_since > 0 ? LK_CYCLE_CERTAIN : stall.saw_cycle ? LK_CYCLE_SEEN : LK_NO_CYCLE;
  *own = *wait;
  stall.published = true;
  lk_activity_publish();
}

static bool cycle_has_reached(lk_cycle_stage stage) {
  for (int rank = 0; rank < survey.size; rank++) {
    if (stall.cycle[rank] && lk_survey_is_waiting(&survey, rank) && survey.ranks[rank].wait.cycle < stage)
      return false;
  }
  return true;
}

/* A rank that is certain stays in its wait until the others are too, so that all raise the same error. */
static bool is_deadlocked(double now) {
  if (stall.certain_since > 0)
    return cycle_has_reached(LK_CYCLE_CERTAIN) || now > stall.certain_since + farewell_seconds;
  stall.saw_cycle = lk_cycle_find(&survey, lk_job_rank(), stall.cycle);
  if (!stall.saw_cycle || !cycle_has_reached(LK_CYCLE_SEEN)) return false;
  stall.certain_since = now;
  lk_text text = lk_text_over(deadlock_report, sizeof deadlock_report);
  lk_text_add(&text, "deadlock: ");
  lk_text_add_ranks(&text, stall.cycle, survey.size);
  lk_text_add(&text, " wait for each other in a cycle:");
  lk_survey_describe_ranks(&survey, stall.cycle, &text);
  return false;
}

static void give_up(lk_lane *lane, const char *report) {
  lk_error_set("%s", report);
  lk_blame_current_error(lk_job_rank());
  lk_lane_drop_out(lane);
}

void lk_stall_confirm_deadlock(void) {
  if (stall.certain_since > 0) give_up(stall.lane, deadlock_report);
}

static void time_out(lk_lane *lane) {
  lk_survey_expect_answers(&survey);
  lk_watch_ask();
  do {
    lk_clock_sleep(look_seconds);
    lk_survey_refresh(&survey, lk_job());
  } while (!lk_survey_is_complete(&survey));
  char report[LK_ERROR_CAPACITY];
  lk_text text = lk_text_over(report, sizeof report);
  lk_text_add(&text, "timeout: waited more than %g s for ", lk_job_timeout());
  lk_survey_name_late_ranks(&survey, lk_job_rank(), &text);
  lk_text_add(&text, ":");
  lk_survey_describe_ranks(&survey, NULL, &text);
  lk_survey_describe_recent_calls(&survey, &text);
  survey.deadline = 0;
  stall.timed_out = true;
  give_up(lane, report);
}

static bool is_time_to_look(double seconds_waited) {
  return seconds_waited >= LK_MIN(look_seconds, lk_job_timeout()) &&
         lk_clock_now() >= stall.last_look + look_seconds;
}

/* On a GPU, a call that every rank has made may be queued behind another. */
static void name_those_who_hold_up(lk_wait *wait) {
  for (int rank = 0; rank < survey.size && stall.published; rank++) {
    if (!lk_survey_is_waiting(&survey, rank) || survey.ranks[rank].wait.holds_up[lk_job_rank()] != wait_count)
      continue;
    if (wait->all_arrived) memset(wait->awaited, 0, sizeof wait->awaited);
    wait->all_arrived = false;
    wait->awaited[rank] = true;
  }
}

static void look(lk_lane *lane, lk_wait *wait, const lk_blockage *blockage, double seconds_waited) {
  double now = stall.last_look = lk_clock_now();
  if (stall.certain_since == 0) stall.lane = lane;
  lk_survey_refresh(&survey, lk_job());
  for (int rank = 0; rank < survey.size; rank++) {
    if (survey.states[rank] == LK_RANK_RUNNING && survey.ranks[rank].excused) last_excuse = now;
  }
  last_excuse = LK_MAX(last_excuse, atomic_load(&lk_job()->resumed_at));
  /* At a prompt, a rank that waits can still be made to do something else. */
  if (lk_survey_any_is_held(&survey))
    last_excuse = now;
  else if (stall.certain_since > 0) /* it is about to raise, and so holds up no later wait */
    memcpy(wait->holds_up, survey.ranks[lk_job_rank()].wait.holds_up, sizeof wait->holds_up);
  else
    lk_cycle_find_held_up(&survey, blockage, wait->holds_up);
  name_those_who_hold_up(wait);
  publish(wait, now - seconds_waited);
  lk_survey_refresh(&survey, lk_job());
  if (is_deadlocked(now))
    give_up(stall.lane, deadlock_report);
  else if (stall.certain_since == 0 && now - wait->since > lk_job_timeout())
    time_out(lane);
}

void lk_stall_on_host(lk_lane *lane, const lk_work *work, double seconds_waited) {
  bool over = work ? atomic_load(&work->finished) : lk_lane_is_idle(lane);
  if (over || !is_time_to_look(seconds_waited)) return;
  lk_wait wait;
  lk_stall_describe(lane, work, &wait);
  lk_cycle_needs_of_host(lane, work, &wait);
  look(lane, &wait, &(lk_blockage){0}, seconds_waited);
}

void lk_stall_on_device(lk_lane *suspect, double seconds_waited) {
  if (!is_time_to_look(seconds_waited)) return;
  lk_wait wait = {.call = "its work on the GPU", .all_arrived = true};
  lk_blockage blockage = lk_history_find_blockage();
  const lk_past_call *stuck = blockage.stuck;
  if (stuck) {
    describe(stuck->lane, stuck->sequence, &stuck->call, &wait);
    lk_cycle_needs_of_device(stuck, &wait);
  } else if (suspect->verified < suspect->posted) {
    describe_oldest_unverified(suspect, &wait);
  }
  look(stuck ? stuck->lane : suspect, &wait, &blockage, seconds_waited);
}
