/* One reduction. Every rank issues the same collectives, whether its backward works, fails, or never ran: the
 * roll call of a join, the buckets with the used map and the ballot, the embedder's own, and the one
 * rebuild. */
#include "ddp/state.h"

#include "base/first_failure.h"
#include "base/hash.h"
#include "base/series.h"
#include "base/threads.h"
#include "base/trace.h"
#include "capture/capture.h"
#include "comm/generation.h"
#include "ops/elementwise.h"
#include "tensor/reduce.h"

#include <math.h>
#include <stdio.h>

/* Counted apart in each generation, since a backward that was typed on some ranks and cancelled must leave no
 * mark. */
static int64_t next_number(lk_reducer *reducer) {
  lk_round_count *rounds = &reducer->rounds[lk_generation_is_typed()];
  if (rounds->generation != lk_generation()) *rounds = (lk_round_count){lk_generation(), 0};
  return ++rounds->count;
}

/* As when another rank takes every step, and broadcasts the weights. */
static bool is_updated_without_steps(const lk_reducer *reducer) {
  for (int i = 0; i < reducer->count && reducer->round.label.number > 1; i++) {
    lk_replica *replica = lk_slot_of(&reducer->members[i])->replica;
    if (replica) lk_replica_notice_write(replica);
    if (replica && replica->is_excused) return true;
  }
  return false;
}

void lk_round_begin(lk_reducer *reducer, lk_round_kind kind) {
  lk_round *round = &reducer->round;
  round->label = (lk_round_label){.kind = kind, .number = next_number(reducer)};
  round->source = lk_group_member(reducer->options.group, 0);
  round->active = round->contributors = lk_group_size(reducer->options.group);
  round->started = lk_clock_now();
  round->failures_before = lk_job_failure_count();

  uint64_t steps = 0, digest = LK_HASH_START + reducer->is_rebuilt;
  for (int i = 0; i < reducer->count; i++) steps = LK_MAX(steps, lk_slot_of(&reducer->members[i])->steps);
  bool may_differ = lk_used_map_is_summed(reducer);
  for (const lk_member *member = reducer->members; member < reducer->members + reducer->count; member++) {
    uint8_t facts[] = {may_differ || member->used, (uint8_t)reducer->order[member - reducer->members]};
    digest = lk_hash_add(digest, facts, sizeof facts);
  }
  round->label.step = steps == 0 && is_updated_without_steps(reducer) ? 0 : (int64_t)steps + 1;
  round->label.digest = (int64_t)(digest >> 32);
}

lk_purpose lk_round_purpose(const lk_reducer *reducer, const char *part) {
  const lk_round_label *label = &reducer->round.label;
  lk_purpose purpose;
  char step[24] = "?";
  if (label->step > 0) snprintf(step, sizeof step, "%lld", (long long)label->step);
  snprintf(purpose.text, sizeof purpose.text, "DDP %d, %s, %s %lld, step %s, trainable set %08x",
           reducer->number, part, label->kind == LK_SYNC_ROUND ? "sync" : "backward",
           (long long)label->number, step, (unsigned)label->digest);
  if (reducer->round.recorded) lk_round_record_purpose(reducer->round.recorded, part, &purpose);
  return purpose;
}

/* Launching */

/* x - x is NaN for a NaN or an infinity, and otherwise 0, so the sum cannot overflow. */
static lk_status test_finite(lk_tensor *tensor, bool *finite) {
  LK_AUTO lk_tensor *zeros = NULL;
  LK_AUTO lk_tensor *sum = NULL;
  lk_scalar value;
  LK_TRY(LK_APPLY(sub, &zeros, LK_TENSOR(tensor), LK_TENSOR(tensor)));
  LK_TRY(lk_tensor_sum(zeros, (1U << lk_tensor_ndim(tensor)) - 1, 1, &sum));
  LK_TRY(lk_tensor_item(sum, &value));
  *finite = !isnan(value.as.real);
  return LK_OK;
}

static lk_status vote_on_finiteness(lk_reducer *reducer, const lk_bucket *bucket) {
  bool all_finite = true;
  LK_TRY(test_finite(bucket->gradients, &all_finite));
  for (int place = 0; place < bucket->count && !all_finite; place++) {
    const lk_member *member = lk_member_at(reducer, bucket, place);
    bool finite = true;
    if (member->used) LK_TRY(test_finite(lk_slot_of(member)->view, &finite));
    if (!finite) lk_ballot_vote(reducer, LK_VOTE_NOT_FINITE, member);
  }
  return LK_OK;
}

static lk_status fill(lk_reducer *reducer, const lk_bucket *bucket) {
  for (int place = 0; place < bucket->count; place++) {
    lk_member *member = lk_member_at(reducer, bucket, place);
    LK_TRY(lk_reducer_check_slot(reducer, member));
    LK_TRY(lk_leaf_note_carried(member->leaf));
    /* One that backward reached may still have got no gradient, from a custom function. */
    if (reducer->round.label.kind == LK_BACKWARD_ROUND && lk_used_map_is_summed(reducer))
      member->used = lk_slot_of(member)->unreduced;
    LK_TRY(member->used ? lk_leaf_fill_slot(member->leaf) : lk_leaf_fill_slot_apart(member->leaf));
  }
  if (reducer->options.monitor)
    LK_TRY(lk_monitor_screen(reducer->options.monitor, bucket->gradients, reducer->round.launched == 0));
  return reducer->options.check_finite ? vote_on_finiteness(reducer, bucket) : LK_OK;
}

static lk_status cast_digests(lk_reducer *reducer) {
  const lk_round *round = &reducer->round;
  const lk_reducer_callbacks *callbacks = &reducer->options.callbacks;
  if (!reducer->options.monitor) return LK_OK;
  bool abstains = round->is_shadow || round->is_abandoned;
  if (!abstains && callbacks->prepare_ballot &&
      callbacks->prepare_ballot(callbacks->id, round->source) != LK_OK)
    lk_ballot_vote_error(reducer, lk_error_message());
  reducer->options.monitor->next_salt = (uint32_t)round->label.number;
  return lk_monitor_cast(reducer->options.monitor, reducer->layout.digests, abstains);
}

/* A hook may do anything to a bucket, so then the ballot travels by itself. */
static lk_status send_ballot(lk_reducer *reducer) {
  lk_purpose purpose = lk_round_purpose(reducer, "failure slot");
  lk_request request = {
      .kind = LK_ALL_REDUCE, .tensor = reducer->layout.tail, .op = LK_AVG, .purpose = purpose.text};
  return lk_collective_start(reducer->options.group, &request, &reducer->round.ballot_work);
}

static lk_status await_work(lk_work **work) {
  lk_status status = *work ? lk_work_wait(*work, NULL) : LK_OK;
  lk_work_release(*work);
  *work = NULL;
  return status;
}

/* Nobody knows which calls the hook would have made. Each try at the ballot uses up one of the peers', until
 * they have come to the ballot too. */
static lk_status give_up_on_hook(lk_reducer *reducer, lk_status status) {
  lk_round *round = &reducer->round;
  lk_first_failure failure = {0};
  lk_first_failure_note(&failure, status);
  lk_ballot_vote_error(reducer, lk_error_message());
  if (round->launched < reducer->layout.bucket_count - 1) {
    round->is_abandoned = true;
    lk_first_failure_note(&failure, cast_digests(reducer));
  }
  int tries = 8 * (reducer->layout.bucket_count - round->launched);
  round->launched = reducer->layout.bucket_count;
  do {
    status = lk_ballot_cast(reducer);
    if (status == LK_OK) status = send_ballot(reducer);
    if (status == LK_OK) status = await_work(&round->ballot_work);
  } while (status != LK_OK && --tries > 0);
  round->is_out_of_step = status != LK_OK || lk_job_failure_count() > round->failures_before;
  return lk_first_failure_end(&failure);
}

static lk_status launch(lk_reducer *reducer) {
  lk_round *round = &reducer->round;
  if (!round->opened) {
    if (reducer->join.depth > 0 && !round->is_shadow) LK_TRY(lk_join_announce(reducer));
    round->opened = true;
  }
  bool is_last = round->launched == reducer->layout.bucket_count - 1;
  if (is_last) LK_TRY(lk_used_map_start(reducer));
  if (is_last) LK_TRY(cast_digests(reducer));
  if (is_last) LK_TRY(lk_ballot_cast(reducer));
  LK_TRY(lk_averaging_start(reducer, round->launched));
  round->launched++;
  reducer->stats.reductions++;
  return is_last && reducer->averaging == LK_AVERAGE_BY_HOOK ? send_ballot(reducer) : LK_OK;
}

lk_status lk_round_launch_next(lk_reducer *reducer) {
  lk_round *round = &reducer->round;
  LK_TRACE("bucket", "launch bucket");
  LK_TRY(lk_round_record(reducer));
  if (!round->is_abandoned) LK_TRY(fill(reducer, &reducer->layout.buckets[round->launched]));
  lk_status status = launch(reducer);
  if (status == LK_ERROR_CALLBACK) return give_up_on_hook(reducer, status);
  round->is_out_of_step = status != LK_OK;
  return status;
}

/* Waiting */

/* Everything is waited for, even after a failure, since its memory is in use. */
static lk_status await_launched(lk_reducer *reducer) {
  lk_round *round = &reducer->round;
  lk_first_failure failure = {0};
  LK_TRACE("bucket", "wait for buckets");
  lk_first_failure_note(&failure, await_work(&round->map_work));
  for (; round->awaited < round->launched; round->awaited++)
    lk_first_failure_note(&failure, lk_averaging_finish(reducer, round->awaited));
  lk_first_failure_note(&failure, await_work(&round->ballot_work));
  round->is_out_of_step = round->is_out_of_step || failure.status != LK_OK;
  return lk_first_failure_end(&failure);
}

/* One bucket at a time: if the peers are in some other collective, one mismatch leaves all ranks in step. */
lk_status lk_round_abandon(lk_reducer *reducer, const char *reason) {
  lk_round *round = &reducer->round;
  if (round->is_out_of_step) return LK_FAIL(LK_ERROR_COMM, "%s", reason);
  round->is_abandoned = true;
  lk_ballot_vote_error(reducer, reason);
  while (round->launched < reducer->layout.bucket_count) {
    LK_TRY(lk_round_launch_next(reducer));
    LK_TRY(await_launched(reducer));
  }
  return LK_OK;
}

static bool may_rebuild(const lk_reducer *reducer) {
  return reducer->round.label.kind == LK_BACKWARD_ROUND && !reducer->is_rebuilt;
}

/* A host that is ahead of its device would have to wait in order to learn the outcome. */
static bool can_count_later(const lk_reducer *reducer) {
  const lk_device *device = reducer->layout.spare->storage->device;
  for (int i = 0; i < reducer->layout.bucket_count; i++) {
    if (reducer->layout.buckets[i].buffer->storage->device != device) return false;
  }
  return !device->table->host_memory && !reducer->round.has_voted && !reducer->round.is_shadow &&
         !may_rebuild(reducer) && !lk_used_map_is_needed(reducer);
}

static lk_status count_now(lk_reducer *reducer) {
  lk_monitor *monitor = reducer->options.monitor;
  lk_first_failure failure = {0};
  lk_first_failure_note(&failure, lk_ballot_count(reducer));
  if (monitor && failure.status != LK_OK) {
    lk_monitor_dismiss(monitor); /* a lasting difference shows again in the next round */
  } else if (monitor) {
    /* On a GPU, the first round is the only one whose outcome every rank is sure to read at once. */
    bool together = reducer->layout.spare->storage->device->table->host_memory || may_rebuild(reducer);
    lk_first_failure_note(&failure, lk_monitor_report(monitor, together, false));
    reducer->round.is_outvoted = failure.status == LK_ERROR_AUTOGRAD;
  }
  return lk_first_failure_end(&failure);
}

lk_status lk_round_settle(lk_reducer *reducer) {
  lk_round *round = &reducer->round;
  round->launched_at = lk_clock_now();
  LK_TRY(await_launched(reducer));
  if (round->is_out_of_step || round->launched < reducer->layout.bucket_count)
    return LK_OK; /* it has failed */

  /* Before the count, since a peer on a GPU gets this far without knowing the outcome. */
  const lk_reducer_callbacks *callbacks = &reducer->options.callbacks;
  bool all_active = round->active == lk_group_size(reducer->options.group);
  if (callbacks->conclude) LK_TRY(callbacks->conclude(callbacks->id, round->source, all_active));
  bool counts_later = can_count_later(reducer);
  if (!counts_later) LK_TRY(lk_capture_interrupt("DDP had to read the outcome of its backward"));
  if (reducer->options.monitor)
    LK_TRY(lk_monitor_judge(reducer->options.monitor, reducer->layout.digests, counts_later));
  LK_TRY(counts_later ? lk_ballot_count_later(reducer) : count_now(reducer));
  LK_TRY(lk_join_restore_carried(reducer));
  return lk_used_map_apply(reducer);
}

static lk_status keep_gradients(lk_reducer *reducer, const lk_run *run) {
  const lk_round *round = &reducer->round;
  for (int i = 0; i < reducer->count; i++) {
    lk_grad_slot *slot = lk_slot_of(&reducer->members[i]);
    if (slot->owner == reducer) slot->unreduced = slot->assigned = slot->discarded = false;
  }
  if (reducer->options.monitor && reducer->averaging == LK_AVERAGE_EXACTLY && reducer->join.depth == 0)
    lk_monitor_vouch(reducer->options.monitor);
  if (run) {
    reducer->stats.backwards++;
    reducer->stats.backward_seconds += round->launched_at - round->started;
    reducer->stats.wait_seconds += lk_clock_now() - round->launched_at;
  }
  return may_rebuild(reducer) ? lk_layout_rebuild(reducer, run) : LK_OK;
}

lk_status lk_round_end(lk_reducer *reducer, const lk_run *run, bool succeeded) {
  lk_status status = succeeded ? keep_gradients(reducer, run) : lk_ballot_clear(reducer);
  if (!succeeded || status != LK_OK || reducer->round.is_shadow) lk_reducer_discard_gradients(reducer);
  /* After a mismatch the peers may never have begun this round, so it does not count. */
  if (!succeeded && lk_job_failure_count() > reducer->round.failures_before) {
    reducer->rounds[lk_generation_is_typed()].count = reducer->round.label.number - 1;
    if (reducer->options.monitor) lk_monitor_note_reported(reducer->options.monitor);
  }
  free(reducer->round.reason);
  reducer->round = (lk_round){0};
  return status;
}

lk_status lk_round_complete(lk_reducer *reducer) {
  LK_SERIES();
  LK_NO_GRAD();
  lk_first_failure failure = {0};
  while (failure.status == LK_OK && reducer->round.launched < reducer->layout.bucket_count)
    lk_first_failure_note(&failure, lk_round_launch_next(reducer));
  if (failure.status != LK_OK && failure.status != LK_ERROR_COMM)
    lk_first_failure_note(&failure, lk_round_abandon(reducer, lk_error_message()));
  lk_first_failure_note(&failure, lk_round_settle(reducer));

  /* Whether a vote ends the job is for the ranks that have data to decide. */
  bool is_others_failure =
      reducer->round.is_shadow && reducer->round.is_outvoted && !reducer->round.has_voted;
  lk_first_failure_note(&failure, lk_round_end(reducer, NULL, failure.status == LK_OK));
  lk_status status = lk_first_failure_end(&failure);
  return is_others_failure ? LK_OK : status;
}
