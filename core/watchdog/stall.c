#include "watchdog/stall.h"

#include "base/threads.h"
#include "comm/channel.h"
#include "comm/wait.h"
#include "job/blame.h"
#include "watchdog/deadlock.h"
#include "watchdog/needs.h"
#include "watchdog/report.h"
#include "watchdog/slow.h"
#include "watchdog/watchdog.h"

#include <string.h>

static const double check_seconds = 0.02;

static lk_snapshot snapshot;
static uint32_t wait_count;
static double paused_until; /* No time before this counts toward a timeout. */
static struct {
  bool published, timed_out;
  double last_check;
  lk_deadlock deadlock;
  lk_channel *channel; /* This is the channel that a deadlock breaks. */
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

void lk_stall_restart(void) {
  paused_until = lk_clock_now();
  lk_stall_end();
}

bool lk_stall_is_deadlock(void) { return stall.deadlock.stage == LK_CYCLE_CERTAIN; }

static bool same_needs(const lk_wait *a, const lk_wait *b) {
  return a->needed.group == b->needed.group && a->needed.generation == b->needed.generation &&
         a->needed.sender == b->needed.sender && a->needed.receiver == b->needed.receiver &&
         a->needed.sequence == b->needed.sequence && memcmp(a->needs, b->needs, sizeof a->needs) == 0;
}

/* The edges of other ranks name a wait by its number, so a wait whose needs have changed gets a new number.
 */
static void publish(lk_wait *wait, double since) {
  lk_wait *own = &lk_activity_edit()->wait;
  if (!stall.published || (!lk_stall_is_deadlock() && !same_needs(own, wait))) {
    wait_count++;
    stall.deadlock.stage = LK_NO_CYCLE;
  }
  wait->number = wait_count;
  wait->since = LK_MAX(stall.published ? own->since : since, paused_until);
  wait->slow = own->slow;
  wait->cycle = stall.deadlock.stage;
  *own = *wait;
  stall.published = true;
  lk_activity_publish();
}

static void give_up(lk_channel *channel, const char *report) {
  lk_error_set("%s", report);
  lk_blame_current_error(lk_job_rank());
  lk_channel_drop_out(channel);
}

void lk_stall_confirm_deadlock(void) {
  if (lk_stall_is_deadlock()) give_up(stall.channel, deadlock_report);
}

static void time_out(lk_channel *channel) {
  lk_snapshot_expect_answers(&snapshot);
  lk_watchdog_ask();
  do {
    lk_clock_sleep(check_seconds);
    lk_snapshot_refresh(&snapshot, lk_job());
  } while (!lk_snapshot_is_complete(&snapshot));
  char report[LK_ERROR_CAPACITY];
  lk_text text = lk_text_over(report, sizeof report);
  lk_report_timeout(&snapshot, lk_job_rank(), lk_job_timeout(), &text);
  snapshot.deadline = 0;
  stall.timed_out = true;
  give_up(channel, report);
}

static bool is_time_to_check(double seconds_waited) {
  return seconds_waited >= LK_MIN(check_seconds, lk_job_timeout()) &&
         lk_clock_now() >= stall.last_check + check_seconds;
}

/* Publishes the wait with its edges, and then acts on what the pure functions make of a fresh snapshot. */
static void check(lk_channel *channel, lk_wait *wait, const lk_blockage *blockage, double seconds_waited) {
  int rank = lk_job_rank();
  bool was_certain = lk_stall_is_deadlock();
  if (!was_certain) stall.channel = channel;
  lk_snapshot_refresh(&snapshot, lk_job());
  double now = stall.last_check = snapshot.taken_at;
  paused_until = LK_MAX(paused_until, lk_slow_paused_until(&snapshot));
  lk_deadlock_find_edges(&snapshot, rank, &stall.deadlock, lk_needs_is_withheld, blockage, wait->holds_up);
  if (stall.published) lk_deadlock_name_holders(&snapshot, rank, wait_count, wait);
  publish(wait, now - seconds_waited);

  lk_snapshot_refresh(&snapshot, lk_job());
  if (lk_deadlock_step(&snapshot, rank, &stall.deadlock)) {
    give_up(stall.channel, deadlock_report);
  } else if (!lk_stall_is_deadlock()) {
    if (now - wait->since > lk_job_timeout()) time_out(channel);
  } else if (!was_certain) { /* The report is written now, while every rank of the cycle is still in its wait.
                              */
    lk_text text = lk_text_over(deadlock_report, sizeof deadlock_report);
    lk_report_deadlock(&snapshot, stall.deadlock.members, &text);
  }
}

void lk_stall_on_host(lk_channel *channel, const lk_work *work, double seconds_waited) {
  bool over = work ? atomic_load(&work->finished) : lk_channel_is_idle(channel);
  if (over || !is_time_to_check(seconds_waited)) return;
  lk_wait wait;
  lk_wait_describe(channel, work, &wait);
  lk_needs_of_host(channel, work, &wait);
  check(channel, &wait, &(lk_blockage){0}, seconds_waited);
}

void lk_stall_on_device(lk_channel *suspect, double seconds_waited) {
  if (!is_time_to_check(seconds_waited)) return;
  lk_wait wait;
  lk_blockage blockage = lk_flight_recorder_find_blockage();
  lk_wait_describe_device(suspect, blockage.stuck, &wait);
  if (blockage.stuck) lk_needs_of_device(blockage.stuck, &wait);
  check(blockage.stuck ? blockage.stuck->channel : suspect, &wait, &blockage, seconds_waited);
}
