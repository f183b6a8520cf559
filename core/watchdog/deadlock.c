#include "watchdog/deadlock.h"

#include <string.h>

/* How long a rank that is certain waits for the others on its cycle to become certain too. */
static const double linger_seconds = 0.5;

void lk_deadlock_find_edges(const lk_snapshot *snapshot, int rank, const lk_deadlock *state,
                            lk_is_withheld *is_withheld, const void *context, uint32_t *holds_up) {
  /* At a prompt, a blocked rank can still be made to do something else, so it holds up nobody for good. */
  bool any_is_held = lk_snapshot_any_is_held(snapshot);
  for (int other = 0; other < snapshot->size; other++) {
    const lk_wait *wait = &snapshot->ranks[other].wait;
    if (any_is_held)
      holds_up[other] = 0;
    else if (state->stage ==
             LK_CYCLE_CERTAIN) /* This rank is about to raise, so it holds up no later wait. */
      holds_up[other] = snapshot->ranks[rank].wait.holds_up[other];
    else if (lk_snapshot_is_waiting(snapshot, other) && wait->needs[rank] &&
             is_withheld(&wait->needed, context))
      holds_up[other] = wait->number;
    else
      holds_up[other] = 0;
  }
}

void lk_deadlock_name_holders(const lk_snapshot *snapshot, int rank, uint32_t number, lk_wait *wait) {
  for (int other = 0; other < snapshot->size; other++) {
    if (!lk_snapshot_is_waiting(snapshot, other) || snapshot->ranks[other].wait.holds_up[rank] != number)
      continue;
    if (wait->all_arrived) memset(wait->awaited, 0, sizeof wait->awaited);
    wait->all_arrived = false;
    wait->awaited[other] = true;
  }
}

static bool waits_for(const lk_snapshot *snapshot, int waiter, int holder) {
  return lk_snapshot_is_waiting(snapshot, waiter) && lk_snapshot_is_waiting(snapshot, holder) &&
         snapshot->ranks[holder].wait.holds_up[waiter] == snapshot->ranks[waiter].wait.number;
}

/* Marks the ranks that `start` waits for, directly or not, or without `forward` those that wait for it. It
 * marks `start` only if a path leads back to it. */
static void reach(const lk_snapshot *snapshot, int start, bool forward, bool *reached) {
  int queue[LK_MAX_RANKS + 1] = {start}, queued = 1;
  for (int i = 0; i < queued; i++) {
    for (int rank = 0; rank < snapshot->size; rank++) {
      if (reached[rank] ||
          !(forward ? waits_for(snapshot, queue[i], rank) : waits_for(snapshot, rank, queue[i])))
        continue;
      reached[rank] = true;
      queue[queued++] = rank;
    }
  }
}

/* Marks the ranks that are on a cycle with `rank`, and returns false if it is on none. */
static bool find_cycle(const lk_snapshot *snapshot, int rank, bool *members) {
  bool awaited[LK_MAX_RANKS] = {0}, waiting[LK_MAX_RANKS] = {0};
  reach(snapshot, rank, true, awaited);
  if (!awaited[rank]) return false;
  reach(snapshot, rank, false, waiting);
  for (int other = 0; other < snapshot->size; other++) members[other] = awaited[other] && waiting[other];
  return true;
}

static bool all_have_reached(const lk_snapshot *snapshot, const bool *members, lk_cycle_stage stage) {
  for (int rank = 0; rank < snapshot->size; rank++) {
    if (members[rank] && lk_snapshot_is_waiting(snapshot, rank) && snapshot->ranks[rank].wait.cycle < stage)
      return false;
  }
  return true;
}

bool lk_deadlock_step(const lk_snapshot *snapshot, int rank, lk_deadlock *state) {
  if (state->stage == LK_CYCLE_CERTAIN) {
    return all_have_reached(snapshot, state->members, LK_CYCLE_CERTAIN) ||
           snapshot->taken_at > state->certain_since + linger_seconds;
  }
  state->stage = find_cycle(snapshot, rank, state->members) ? LK_CYCLE_SEEN : LK_NO_CYCLE;
  if (state->stage == LK_CYCLE_SEEN && all_have_reached(snapshot, state->members, LK_CYCLE_SEEN)) {
    state->stage = LK_CYCLE_CERTAIN;
    state->certain_since = snapshot->taken_at;
  }
  return false;
}
