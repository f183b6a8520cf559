#include "comm/cycle.h"

static void need(const lk_lane *lane, uint64_t sequence, lk_wait *wait) {
  const lk_board *board = &lane->board;
  wait->needed = lk_history_id(lane, sequence);
  for (int member = 0; member < board->size; member++)
    wait->needs[board->ranks[member]] = member != board->index;
}

void lk_cycle_needs_of_host(const lk_lane *lane, const lk_work *work, lk_wait *wait) {
  if (lane->mismatch_since > 0) return; /* that will end the wait */
  if (!work) {
    need(lane, lane->submitted - 1, wait);
    return;
  }
  /* Calls end in order. An eager one needs the others only to connect, or for room on the board or in the
   * host's buffers. */
  const lk_work *latest = NULL;
  for (const lk_work *ahead = lane->first; ahead && ahead->sequence <= work->sequence;
       ahead = ahead->next_in_lane) {
    if (!ahead->call.eager || ahead->connects) latest = ahead;
  }
  if (latest)
    need(lane, latest->sequence, wait);
  else if (work->sequence >= lane->posted && work->sequence >= LK_BOARD_DEPTH)
    need(lane, work->sequence - LK_BOARD_DEPTH, wait);
  else if (!work->transport->queued && lane->verified <= work->sequence)
    need(lane, lane->verified, wait);
}

/* NCCL may buffer what a rank only gives, so a call is sure to need only those whose data it takes. A send is
 * the exception: it has a stream to itself and one peer, so nothing else can be what stalls it. */
void lk_cycle_needs_of_device(const lk_past_call *stuck, lk_wait *wait) {
  const lk_descriptor *call = &stuck->call;
  bool from_root = call->kind == LK_BROADCAST || call->kind == LK_SCATTER;
  bool to_root = call->kind == LK_REDUCE || call->kind == LK_GATHER, is_root = call->peer == lk_job_rank();
  bool is_empty = lk_shape_product(&call->shape, 0, call->shape.ndim) == 0;
  if (is_empty || stuck->lane->mismatch_since > 0 || (from_root && is_root) || (to_root && !is_root)) return;
  need(stuck->lane, stuck->sequence, wait);
  for (int rank = 0; rank < lk_job_size() && from_root; rank++) wait->needs[rank] = rank == call->peer;
}

static bool withholds(const lk_blockage *blockage, const lk_call_id *id) {
  const lk_lane *lane = lk_history_lane(id);
  if (!lane) return true;
  if (id->sequence < lane->submitted) return lk_history_is_behind(blockage, id);
  return id->receiver != lk_job_rank() || !lane->first; /* an earlier recv may yet make room for the sender */
}

void lk_cycle_find_held_up(const lk_survey *survey, const lk_blockage *blockage, uint32_t *holds_up) {
  for (int rank = 0; rank < survey->size; rank++) {
    const lk_wait *wait = &survey->ranks[rank].wait;
    bool held = lk_survey_is_waiting(survey, rank) && wait->needs[lk_job_rank()] &&
                withholds(blockage, &wait->needed);
    holds_up[rank] = held ? wait->number : 0;
  }
}

static bool waits_for(const lk_survey *survey, int waiter, int holder) {
  return lk_survey_is_waiting(survey, waiter) && lk_survey_is_waiting(survey, holder) &&
         survey->ranks[holder].wait.holds_up[waiter] == survey->ranks[waiter].wait.number;
}

/* Marks the start only if a path leads back to it. */
static void reach(const lk_survey *survey, int start, bool forward, bool *reached) {
  int queue[LK_MAX_RANKS + 1] = {start}, queued = 1;
  for (int i = 0; i < queued; i++) {
    for (int rank = 0; rank < survey->size; rank++) {
      if (reached[rank] || !(forward ? waits_for(survey, queue[i], rank) : waits_for(survey, rank, queue[i])))
        continue;
      reached[rank] = true;
      queue[queued++] = rank;
    }
  }
}

bool lk_cycle_find(const lk_survey *survey, int rank, bool *members) {
  bool awaited[LK_MAX_RANKS] = {0}, waiting[LK_MAX_RANKS] = {0};
  reach(survey, rank, true, awaited);
  if (!awaited[rank]) return false;
  reach(survey, rank, false, waiting);
  for (int other = 0; other < survey->size; other++) members[other] = awaited[other] && waiting[other];
  return true;
}
