#include "watchdog/slow.h"

double lk_slow_paused_until(const lk_snapshot *snapshot) {
  for (int rank = 0; rank < snapshot->size; rank++) {
    const lk_activity *activity = &snapshot->ranks[rank];
    if (snapshot->states[rank] == LK_RANK_RUNNING && (activity->pauses_timeouts || activity->shell.held))
      return snapshot->taken_at;
  }
  return snapshot->resumed_at;
}

/* Whether a rank of this host has printed the report, or one that is lower than `below` is preparing it. */
static bool is_reported_by_another(const lk_snapshot *snapshot, int below) {
  for (int rank = 0; rank < snapshot->size; rank++) {
    if (snapshot->is_remote[rank] || !lk_snapshot_is_waiting(snapshot, rank)) continue;
    lk_slow_stage stage = snapshot->ranks[rank].wait.slow;
    if (stage == LK_SLOW_REPORTED || (stage == LK_SLOW_REPORTING && rank < below)) return true;
  }
  return false;
}

lk_slow_action lk_slow_decide(const lk_snapshot *snapshot, int rank, double slow_after) {
  const lk_wait *wait = &snapshot->ranks[rank].wait;
  if (wait->number == 0 || wait->slow == LK_SLOW_REPORTED || lk_snapshot_any_is_held(snapshot))
    return LK_SLOW_NOTHING;
  if (is_reported_by_another(snapshot, 0)) return LK_SLOW_MARK_REPORTED;
  if (wait->slow == LK_SLOW_UNREPORTED) {
    bool is_slow = snapshot->taken_at >= LK_MAX(wait->since, snapshot->resumed_at) + slow_after;
    return is_slow && !is_reported_by_another(snapshot, snapshot->size) ? LK_SLOW_ASK : LK_SLOW_NOTHING;
  }
  bool is_ready = lk_snapshot_is_complete(snapshot) && !is_reported_by_another(snapshot, rank);
  return is_ready ? LK_SLOW_PRINT : LK_SLOW_NOTHING;
}
