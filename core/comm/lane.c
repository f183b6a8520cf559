#include "comm/lane.h"

#include "base/series.h"
#include "base/threads.h"
#include "comm/blame.h"
#include "comm/control.h"
#include "comm/epoch.h"
#include "comm/history.h"
#include "device/recording.h"

#include <stdio.h>
#include <string.h>

/* How long a mismatch waits for the remaining ranks, so that the report can show their calls too. */
static const double straggler_seconds = 1;

void lk_work_fail(lk_work *work, lk_status status) {
  if (work->status != LK_OK) return;
  lk_job_count_failure();
  work->status = status;
  work->failure = strdup(lk_error_message());
}

static void retire_head(lk_lane *lane) {
  lk_work *work = lane->first;
  lane->first = work->next_in_lane;
  if (!lane->first) lane->last = NULL;
  if (lane->first_unposted == work) lane->first_unposted = lane->first;
  if (lane->first_unverified == work) lane->first_unverified = lane->first;
  if (work->span) lk_span_end(work->span);
  atomic_store(&work->finished, true);
}

void lk_lane_break(lk_lane *lane) {
  if (lane->broken) return;
  lk_job_count_failure();
  lane->broken = true;
  lane->failure = strdup(lk_error_message());
  for (; lane->first; retire_head(lane)) lk_work_fail(lane->first, LK_ERROR_COMM);
}

void lk_lane_drop_out(lk_lane *lane) {
  if (!lane->broken) lk_board_drop_out(&lane->board, lk_error_message());
  lk_lane_break(lane);
}

lk_status lk_lane_status(const lk_lane *lane) {
  return lane->broken ? LK_FAIL(LK_ERROR_COMM, "%s", lane->failure ? lane->failure : "a collective failed")
                      : LK_OK;
}

bool lk_lane_is_idle(const lk_lane *lane) {
  return lane->broken || (!lane->first && lane->verified == lane->posted);
}

void lk_lane_disconnect(lk_lane *lane) {
  for (int type = 0; type < LK_DEVICE_TYPE_COUNT; type++) {
    lk_link *link = &lane->links[type];
    if (!link->state) continue;
    if (lk_transport_for((lk_device_type)type)->queued) lk_recordings_release_link(link);
    lk_transport_for((lk_device_type)type)->disconnect(link, lane->broken);
    link->state = NULL;
  }
}

static void report(const lk_lane *lane, uint64_t sequence, const char *cause) {
  char buffer[LK_ERROR_CAPACITY];
  lk_text text = lk_text_over(buffer, sizeof buffer);
  lk_text_add(&text, "%s (call %llu among these ranks):", cause, (unsigned long long)sequence + 1);
  lk_board_describe(&lane->board, sequence, &text);
  lk_error_set("%s", buffer);
}

/* A call that has been posted cannot be withdrawn, so in a series each waits until the one before is known to
 * match. It could not have started any sooner, unless it is eager. */
static bool may_post(const lk_lane *lane, const lk_work *work) {
  bool follows_in_series = lane->series.number && work->sequence > lane->series.first_call;
  return (!follows_in_series || work->call.eager || lane->verified == lane->posted) &&
         lk_board_has_room(&lane->board, lane->posted);
}

/* The script did not make these calls itself, so it is told what to change. */
static void add_remedy(const lk_lane *lane, uint64_t sequence) {
  for (int member = 0; member < lane->board.size; member++) {
    const lk_descriptor *call = lk_board_entry(&lane->board, member, sequence);
    if (!call || !strstr(call->purpose, "SyncBatchNorm")) continue;
    lk_error_set(
        "%s\nAll ranks must train the same synchronised layers, in the same order. Give a layer an empty "
        "batch where there are no rows for it, use plain BatchNorm, or call eval() before evaluating.",
        lk_error_message());
    return;
  }
}

/* Ranks whose calls have one purpose are at the same place, and so stay in step by themselves. */
static bool have_one_purpose(const lk_lane *lane, const lk_work *work) {
  for (int member = 0; member < lane->board.size; member++) {
    const lk_descriptor *call = lk_board_entry(&lane->board, member, work->sequence);
    if (call && (!call->purpose[0] || strcmp(call->purpose, work->call.purpose) != 0)) return false;
  }
  return true;
}

/* Fails the calls that follow a mismatch in its series, with the thread's message. */
static void withdraw_series(lk_lane *lane, lk_work *mismatched) {
  if (!lane->series.number || mismatched->sequence < lane->series.first_call ||
      have_one_purpose(lane, mismatched))
    return;
  if (!lane->series.mismatch) lane->series.mismatch = strdup(lk_error_message());
  lk_work *withdrawn = lane->first_unposted;
  if (!withdrawn) return;
  for (lane->last = mismatched; lane->last->next_in_lane != withdrawn;) lane->last = lane->last->next_in_lane;
  lane->last->next_in_lane = lane->first_unposted = NULL;
  if (lane->first_unverified == withdrawn) lane->first_unverified = NULL;
  lane->submitted = lane->posted;
  for (lk_work *next; withdrawn; withdrawn = next) {
    next = withdrawn->next_in_lane;
    lk_work_fail(withdrawn, LK_ERROR_COMM);
    if (withdrawn->span) lk_span_end(withdrawn->span);
    atomic_store(&withdrawn->finished, true);
  }
}

static lk_status enter_series(lk_lane *lane) {
  int64_t number = lk_series_current();
  if (number != lane->series.number) {
    free(lane->series.mismatch);
    lane->series.mismatch = NULL;
    lane->series.number = number;
    lane->series.first_call = lane->submitted;
  }
  return lane->series.mismatch ? LK_FAIL(LK_ERROR_COMM, "%s", lane->series.mismatch) : LK_OK;
}

static bool post_pending(lk_lane *lane) {
  uint64_t before = lane->posted;
  for (lk_work *work; (work = lane->first_unposted) && may_post(lane, work);) {
    lk_board_post(&lane->board, lane->posted++, &work->call);
    lane->first_unposted = work->next_in_lane;
  }
  return lane->posted > before;
}

static lk_span begin_span(const lk_descriptor *call) {
  char name[128], detail[256];
  snprintf(name, sizeof name, "%s%s%s", lk_collective_name(call->kind), call->purpose[0] ? " for " : "",
           call->purpose);
  lk_descriptor bare = *call;
  bare.purpose[0] = '\0';
  lk_text text = lk_text_over(detail, sizeof detail);
  lk_descriptor_describe(&bare, &text);
  return lk_span_begin("collective", name, detail, true);
}

lk_status lk_lane_submit(lk_lane *lane, lk_work *work) {
  LK_TRY(lk_lane_status(lane));
  LK_TRY(enter_series(lane));
  if (lane->submitted == 0) LK_TRY(lk_history_add_lane(work->group, lane));
  work->sequence = lane->submitted++;
  lk_history_add(work);
  lk_trail_note_call(&lk_job()->ranks[lk_job_rank()].trail, &work->call);
  if (lk_trace) work->span = begin_span(&work->call);
  *(lane->last ? &lane->last->next_in_lane : &lane->first) = work;
  lane->last = work;
  if (!lane->first_unposted) lane->first_unposted = work;
  if (!lane->first_unverified) lane->first_unverified = work;
  post_pending(lane);
  return LK_OK;
}

/* Copies what the work needs from the board, whose entries may be reused once verified. */
static void accept_agreement(const lk_lane *lane, lk_work *work) {
  lk_collective_kind kind = work->call.kind;
  if (kind == LK_SCATTER) work->source = *lk_board_entry(&lane->board, work->transfer.root, work->sequence);
  for (int member = 0; member < lane->board.size && (kind == LK_ALL_GATHER || kind == LK_GATHER); member++) {
    const lk_shape *shape = &lk_board_entry(&lane->board, member, work->sequence)->shape;
    work->rows[member] = shape->ndim ? shape->size[0] : 1;
  }
  work->agreed = true;
}

static bool check_dropped_out(const lk_lane *lane) {
  for (int member = 0; member < lane->board.size; member++) {
    const char *reason = lk_board_dropout_reason(&lane->board, member);
    if (!reason) continue;
    lk_error_set("rank %d could not do its part: %s", lane->board.ranks[member], reason);
    lk_blame_current_error(lane->board.ranks[member]);
    return true;
  }
  return false;
}

static bool verify_next(lk_lane *lane) {
  lk_verdict verdict = lk_board_compare(&lane->board, lane->verified);
  if (verdict.mismatched && lane->mismatch_since == 0) lane->mismatch_since = lk_clock_now();
  if (!verdict.complete && !(verdict.mismatched && lk_clock_now() > lane->mismatch_since + straggler_seconds))
    return false;

  lk_work *work = lane->first_unverified;
  if (work && work->sequence != lane->verified) work = NULL; /* it started eagerly, and has finished */
  if (work) lane->first_unverified = work->next_in_lane;
  if (verdict.mismatched) {
    report(lane, lane->verified, "collective mismatch: the ranks made different calls");
    add_remedy(lane, lane->verified);
    lk_blame_current_error(lk_job_rank());
    /* If nobody can have started, nothing has moved, and the next call finds the ranks in step. */
    if (verdict.any_eager || !work) {
      lk_lane_break(lane);
    } else {
      lk_work_fail(work, LK_ERROR_COMM);
      withdraw_series(lane, work);
    }
  } else if (check_dropped_out(lane)) {
    lk_lane_break(lane); /* it must not succeed here, having failed there */
  } else if (work) {
    accept_agreement(lane, work);
  }
  lane->mismatch_since = 0;
  lk_board_mark_verified(&lane->board, ++lane->verified);
  return true;
}

static bool may_start(const lk_lane *lane, const lk_work *work) {
  return work->agreed || (work->call.eager && work->sequence < lane->posted &&
                          !lk_board_compare(&lane->board, work->sequence).mismatched);
}

lk_work *lk_lane_unprepared(const lk_lane *lane) {
  lk_work *work = lane->first;
  return work && work->agreed && !work->prepared ? work : NULL;
}

static bool advance_head(lk_lane *lane, bool on_script_thread) {
  lk_work *work = lane->first;
  lk_advance advance = LK_FINISHED;
  if (work->status == LK_OK && (!work->prepared || !may_start(lane, work))) return false;
  if (work->status == LK_OK && work->transport) {
    if (work->transport->queued && !on_script_thread) return false;
    lk_link *link = work->link;
    lk_status status = work->transport->advance(link, &work->transfer, &advance);
    if (link->wakes_members) lk_board_ring(&lane->board);
    link->wakes_members = false;
    if (status == LK_OK && advance == LK_FINISHED && work->queued) {
      status = link->device->table->event_record(link->device, work->queued, link->stream);
    }
    if (status != LK_OK) {
      lk_lane_drop_out(lane);
      return true;
    }
  }
  if (advance == LK_FINISHED) retire_head(lane);

  return advance != LK_STALLED;
}

bool lk_lane_advance(lk_lane *lane, bool on_script_thread) {
  bool changed = false;
  while (!lane->broken && lane->verified < lane->posted && verify_next(lane)) changed = true;
  if (post_pending(lane)) changed = true;
  if (lane->first && advance_head(lane, on_script_thread)) changed = true;
  if (lane->broken && on_script_thread) lk_lane_disconnect(lane);
  if (changed && !on_script_thread)
    lk_bell_ring(&lk_job()->ranks[lk_job_rank()]); /* the script may be asleep */
  return changed;
}

static void check_links(lk_lane *lane) {
  for (int type = 0; type < LK_DEVICE_TYPE_COUNT && !lane->broken; type++) {
    const lk_transport *transport = lk_transport_for((lk_device_type)type);
    if (lane->links[type].state && transport->check && transport->check(&lane->links[type]) != LK_OK)
      lk_lane_drop_out(lane);
  }
}

static bool has_finished(int rank) {
  const lk_rank_status *status = &lk_job()->ranks[rank];
  int state = atomic_load(&status->state);
  return state == LK_RANK_FINISHED || (state == LK_RANK_RUNNING && atomic_load(&status->finishing));
}

static void accuse(const lk_lane *lane, uint64_t sequence, int rank, const char *deed) {
  char cause[128];
  snprintf(cause, sizeof cause, "rank %d %s while others wait for it", rank, deed);
  if (sequence < lane->posted)
    report(lane, sequence, cause);
  else
    lk_error_set("%s", cause);
  lk_blame_current_error(rank);
}

/* It says more than the end of a peer that gave up over it. Ask after seeing that end, not before. */
static bool mismatch_is_coming(const lk_lane *lane) {
  for (uint64_t sequence = lane->verified; sequence < lane->posted; sequence++) {
    lk_verdict verdict = lk_board_compare(&lane->board, sequence);
    if (verdict.mismatched || !verdict.complete) return verdict.mismatched;
  }
  return false;
}

/* A rank that finishes has done its part of every call that it posted. */
bool lk_lane_check_deserted(const lk_lane *lane) {
  if (lane->broken) return false;
  for (int member = 0; member < lane->board.size; member++) {
    if (!has_finished(lane->board.ranks[member])) continue;
    uint64_t first_missing = LK_MAX(atomic_load(&lane->board.rows[member].posted), lane->verified);
    if (first_missing >= lane->posted || lk_board_entry(&lane->board, member, first_missing)) continue;
    if (mismatch_is_coming(lane)) return false;
    accuse(lane, first_missing, lane->board.ranks[member], "finished its script");
    if (!lane->is_typed) lk_control_end_job();
    return true;
  }
  return false;
}

static bool check_failed(const lk_lane *lane, bool victims_too) {
  /* This one ends every lane, member or not: news of other ranks may have stopped with it. */
  const lk_cause *cause = lk_job_cause(lk_job());
  if (cause && cause->rank != lk_job_rank() &&
      (cause->blames < 0 || (victims_too && !mismatch_is_coming(lane)))) {
    accuse(lane, lane->verified, cause->rank, "failed");
    return true;
  }
  for (int member = 0; member < lane->board.size; member++) {
    int rank = lane->board.ranks[member];
    const lk_rank_status *status = &lk_job()->ranks[rank];
    if (member == lane->board.index || atomic_load(&status->state) != LK_RANK_FAILED) continue;
    if (atomic_load(&status->blames) != 0 && (!victims_too || mismatch_is_coming(lane))) continue;
    accuse(lane, lane->verified, rank, "failed");
    return true;
  }
  return false;
}

static bool awaits_a_late_member(const lk_lane *lane) {
  if (lane->verified == lane->posted || (lane->first && lane->first->agreed)) return false;
  for (int member = 0; member < lane->board.size; member++) {
    if (!lk_board_entry(&lane->board, member, lane->verified) &&
        !lk_board_dropout_reason(&lane->board, member))
      return true;
  }
  return false;
}

void lk_lane_check_peers(lk_lane *lane) {
  if (lane->broken) return;
  /* Those who wait for the same late rank each time out and name it, rather than the first to give up. */
  bool knows_better = awaits_a_late_member(lane) || mismatch_is_coming(lane);
  if (check_failed(lane, false) || (!knows_better && check_dropped_out(lane)) ||
      lk_lane_check_deserted(lane) || check_failed(lane, true))
    lk_lane_break(lane);
  else
    check_links(lane);
}
