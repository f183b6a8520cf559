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
  lk_reduction_count *reduction_counts = &reducer->reduction_counts[lk_generation_is_typed()];
  if (reduction_counts->generation != lk_generation())
    *reduction_counts = (lk_reduction_count){lk_generation(), 0};
  return ++reduction_counts->count;
}

/* As when another rank takes every step, and broadcasts the weights. */
static bool is_updated_without_steps(const lk_reducer *reducer) {
  for (int i = 0; i < reducer->count && reducer->reduction.label.number > 1; i++) {
    lk_replica *replica = lk_slot_of(&reducer->params[i])->replica;
    if (replica) lk_replica_notice_write(replica);
    if (replica && replica->is_dirty) return true;
  }
  return false;
}

void lk_reduction_begin(lk_reducer *reducer, lk_reduction_kind kind) {
  lk_ddp_reduction *reduction = &reducer->reduction;
  reduction->label = (lk_reduction_label){.kind = kind, .number = next_number(reducer)};
  reduction->source = lk_group_member(reducer->options.group, 0);
  reduction->active = reduction->contributors = lk_group_size(reducer->options.group);
  reduction->started = lk_clock_now();
  reduction->failures_before = lk_job_failure_count();

  uint64_t steps = 0, digest = LK_HASH_START + reducer->is_rebuilt;
  for (int i = 0; i < reducer->count; i++) steps = LK_MAX(steps, lk_slot_of(&reducer->params[i])->steps);
  bool may_differ = lk_used_map_is_summed(reducer);
  for (const lk_ddp_parameter *param = reducer->params; param < reducer->params + reducer->count; param++) {
    uint8_t facts[] = {may_differ || param->used, (uint8_t)reducer->order[param - reducer->params]};
    digest = lk_hash_add(digest, facts, sizeof facts);
  }
  reduction->label.step = steps == 0 && is_updated_without_steps(reducer) ? 0 : (int64_t)steps + 1;
  reduction->label.digest = (int64_t)(digest >> 32);
}

lk_purpose lk_reduction_purpose(const lk_reducer *reducer, const char *part) {
  const lk_reduction_label *label = &reducer->reduction.label;
  lk_purpose purpose;
  char step[24] = "?";
  if (label->step > 0) snprintf(step, sizeof step, "%lld", (long long)label->step);
  snprintf(purpose.text, sizeof purpose.text, "DDP %d, %s, %s %lld, step %s, trainable set %08x",
           reducer->number, part, label->kind == LK_REDUCING_IN_SYNC ? "sync" : "backward",
           (long long)label->number, step, (unsigned)label->digest);
  if (reducer->reduction.recorded) lk_reduction_record_purpose(reducer->reduction.recorded, part, &purpose);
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

static lk_status flag_nonfinite(lk_reducer *reducer, const lk_bucket *bucket) {
  bool all_finite = true;
  LK_TRY(test_finite(bucket->gradients, &all_finite));
  for (int place = 0; place < bucket->count && !all_finite; place++) {
    const lk_ddp_parameter *param = lk_bucket_parameter(reducer, bucket, place);
    bool finite = true;
    if (param->used) LK_TRY(test_finite(lk_slot_of(param)->view, &finite));
    if (!finite) lk_error_flags_set(reducer, LK_FLAG_NOT_FINITE, param);
  }
  return LK_OK;
}

static lk_status fill(lk_reducer *reducer, const lk_bucket *bucket) {
  for (int place = 0; place < bucket->count; place++) {
    lk_ddp_parameter *param = lk_bucket_parameter(reducer, bucket, place);
    LK_TRY(lk_reducer_check_slot(reducer, param));
    LK_TRY(lk_leaf_note_carried(param->leaf));
    /* One that backward reached may still have got no gradient, from a custom function. */
    if (reducer->reduction.label.kind == LK_REDUCING_IN_BACKWARD && lk_used_map_is_summed(reducer))
      param->used = lk_slot_of(param)->unreduced;
    LK_TRY(param->used ? lk_leaf_fill_slot(param->leaf) : lk_leaf_fill_slot_apart(param->leaf));
  }
  if (reducer->options.monitor)
    LK_TRY(lk_monitor_scan_gradients(reducer->options.monitor, bucket->gradients,
                                     reducer->reduction.launched == 0));
  return reducer->options.check_finite ? flag_nonfinite(reducer, bucket) : LK_OK;
}

static lk_status encode_digests(lk_reducer *reducer) {
  const lk_ddp_reduction *reduction = &reducer->reduction;
  const lk_reducer_callbacks *callbacks = &reducer->options.callbacks;
  if (!reducer->options.monitor) return LK_OK;
  bool has_no_data = reduction->is_shadow || reduction->is_abandoned;
  if (!has_no_data && callbacks->prepare_digests &&
      callbacks->prepare_digests(callbacks->id, reduction->source) != LK_OK)
    lk_error_flags_set_failed(reducer, lk_error_message());
  reducer->options.monitor->next_salt = (uint32_t)reduction->label.number;
  return lk_monitor_encode(reducer->options.monitor, reducer->layout.digests, has_no_data);
}

/* A hook may do anything to a bucket, so then the ballot travels by itself. */
static lk_status all_reduce_tail(lk_reducer *reducer) {
  lk_purpose purpose = lk_reduction_purpose(reducer, "failure slot");
  lk_request request = {
      .kind = LK_ALL_REDUCE, .tensor = reducer->layout.tail, .op = LK_AVG, .purpose = purpose.text};
  return lk_collective_start(reducer->options.group, &request, &reducer->reduction.tail_work);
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
  lk_ddp_reduction *reduction = &reducer->reduction;
  lk_first_failure failure = {0};
  lk_first_failure_note(&failure, status);
  lk_error_flags_set_failed(reducer, lk_error_message());
  if (reduction->launched < reducer->layout.bucket_count - 1) {
    reduction->is_abandoned = true;
    lk_first_failure_note(&failure, encode_digests(reducer));
  }
  int tries = 8 * (reducer->layout.bucket_count - reduction->launched);
  reduction->launched = reducer->layout.bucket_count;
  do {
    status = lk_error_flags_write(reducer);
    if (status == LK_OK) status = all_reduce_tail(reducer);
    if (status == LK_OK) status = await_work(&reduction->tail_work);
  } while (status != LK_OK && --tries > 0);
  reduction->is_out_of_step = status != LK_OK || lk_job_failure_count() > reduction->failures_before;
  return lk_first_failure_end(&failure);
}

static lk_status launch(lk_reducer *reducer) {
  lk_ddp_reduction *reduction = &reducer->reduction;
  if (!reduction->opened) {
    if (reducer->join.depth > 0 && !reduction->is_shadow) LK_TRY(lk_join_announce(reducer));
    reduction->opened = true;
  }
  bool is_last = reduction->launched == reducer->layout.bucket_count - 1;
  if (is_last) LK_TRY(lk_used_map_start(reducer));
  if (is_last) LK_TRY(encode_digests(reducer));
  if (is_last) LK_TRY(lk_error_flags_write(reducer));
  LK_TRY(lk_averaging_start(reducer, reduction->launched));
  reduction->launched++;
  reducer->stats.reductions++;
  return is_last && reducer->averaging == LK_AVERAGE_BY_HOOK ? all_reduce_tail(reducer) : LK_OK;
}

lk_status lk_reduction_launch_bucket(lk_reducer *reducer) {
  lk_ddp_reduction *reduction = &reducer->reduction;
  LK_TRACE("bucket", "launch bucket");
  LK_TRY(lk_reduction_record(reducer));
  if (!reduction->is_abandoned) LK_TRY(fill(reducer, &reducer->layout.buckets[reduction->launched]));
  lk_status status = launch(reducer);
  if (status == LK_ERROR_CALLBACK) return give_up_on_hook(reducer, status);
  reduction->is_out_of_step = status != LK_OK;
  return status;
}

/* Waiting */

/* Everything is waited for, even after a failure, since its memory is in use. */
static lk_status await_launched(lk_reducer *reducer) {
  lk_ddp_reduction *reduction = &reducer->reduction;
  lk_first_failure failure = {0};
  LK_TRACE("bucket", "wait for buckets");
  lk_first_failure_note(&failure, await_work(&reduction->map_work));
  for (; reduction->awaited < reduction->launched; reduction->awaited++)
    lk_first_failure_note(&failure, lk_averaging_finish(reducer, reduction->awaited));
  lk_first_failure_note(&failure, await_work(&reduction->tail_work));
  reduction->is_out_of_step = reduction->is_out_of_step || failure.status != LK_OK;
  return lk_first_failure_end(&failure);
}

/* One bucket at a time: if the peers are in some other collective, one mismatch leaves all ranks in step. */
lk_status lk_reduction_abandon(lk_reducer *reducer, const char *reason) {
  lk_ddp_reduction *reduction = &reducer->reduction;
  if (reduction->is_out_of_step) return LK_FAIL(LK_ERROR_COMM, "%s", reason);
  reduction->is_abandoned = true;
  lk_error_flags_set_failed(reducer, reason);
  while (reduction->launched < reducer->layout.bucket_count) {
    LK_TRY(lk_reduction_launch_bucket(reducer));
    LK_TRY(await_launched(reducer));
  }
  return LK_OK;
}

static bool may_rebuild(const lk_reducer *reducer) {
  return reducer->reduction.label.kind == LK_REDUCING_IN_BACKWARD && !reducer->is_rebuilt;
}

/* A host that is ahead of its device would have to wait in order to learn the outcome. */
static bool can_check_later(const lk_reducer *reducer) {
  const lk_device *device = reducer->layout.error_flags->storage->device;
  for (int i = 0; i < reducer->layout.bucket_count; i++) {
    if (reducer->layout.buckets[i].buffer->storage->device != device) return false;
  }
  return !device->table->host_memory && !reducer->reduction.has_own_error && !reducer->reduction.is_shadow &&
         !may_rebuild(reducer) && !lk_used_map_is_needed(reducer);
}

static lk_status check_now(lk_reducer *reducer) {
  lk_monitor *monitor = reducer->options.monitor;
  lk_first_failure failure = {0};
  lk_first_failure_note(&failure, lk_error_flags_check(reducer));
  if (monitor && failure.status != LK_OK) {
    lk_monitor_clear_findings(monitor); /* a lasting difference shows again in the next round */
  } else if (monitor) {
    /* On a GPU, the first round is the only one whose outcome every rank is sure to read at once. */
    bool together = reducer->layout.error_flags->storage->device->table->host_memory || may_rebuild(reducer);
    lk_first_failure_note(&failure, lk_monitor_report(monitor, together, false));
    reducer->reduction.has_group_error = failure.status == LK_ERROR_AUTOGRAD;
  }
  return lk_first_failure_end(&failure);
}

lk_status lk_reduction_finish(lk_reducer *reducer) {
  lk_ddp_reduction *reduction = &reducer->reduction;
  reduction->launched_at = lk_clock_now();
  LK_TRY(await_launched(reducer));
  if (reduction->is_out_of_step || reduction->launched < reducer->layout.bucket_count)
    return LK_OK; /* it has failed */

  /* Before the count, since a peer on a GPU gets this far without knowing the outcome. */
  const lk_reducer_callbacks *callbacks = &reducer->options.callbacks;
  bool all_active = reduction->active == lk_group_size(reducer->options.group);
  if (callbacks->after_buckets)
    LK_TRY(callbacks->after_buckets(callbacks->id, reduction->source, all_active));
  bool checks_later = can_check_later(reducer);
  if (!checks_later) LK_TRY(lk_capture_interrupt("DDP had to read the outcome of its backward"));
  if (reducer->options.monitor)
    LK_TRY(lk_monitor_compare(reducer->options.monitor, reducer->layout.digests, checks_later));
  LK_TRY(checks_later ? lk_error_flags_check_later(reducer) : check_now(reducer));
  LK_TRY(lk_join_restore_carried(reducer));
  return lk_used_map_apply(reducer);
}

static lk_status keep_gradients(lk_reducer *reducer, const lk_run *run) {
  const lk_ddp_reduction *reduction = &reducer->reduction;
  for (int i = 0; i < reducer->count; i++) {
    lk_grad_slot *slot = lk_slot_of(&reducer->params[i]);
    if (slot->owner == reducer) slot->unreduced = slot->assigned = slot->discarded = false;
  }
  if (reducer->options.monitor && reducer->averaging == LK_AVERAGE_EXACTLY && reducer->join.depth == 0)
    lk_monitor_mark_finite(reducer->options.monitor);
  if (run) {
    reducer->stats.backwards++;
    reducer->stats.backward_seconds += reduction->launched_at - reduction->started;
    reducer->stats.wait_seconds += lk_clock_now() - reduction->launched_at;
  }
  return may_rebuild(reducer) ? lk_layout_rebuild(reducer, run) : LK_OK;
}

lk_status lk_reduction_end(lk_reducer *reducer, const lk_run *run, bool succeeded) {
  lk_status status = succeeded ? keep_gradients(reducer, run) : lk_error_flags_clear(reducer);
  if (!succeeded || status != LK_OK || reducer->reduction.is_shadow) lk_reducer_discard_gradients(reducer);
  /* After a mismatch the peers may never have begun this round, so it does not count. */
  if (!succeeded && lk_job_failure_count() > reducer->reduction.failures_before) {
    reducer->reduction_counts[lk_generation_is_typed()].count = reducer->reduction.label.number - 1;
    if (reducer->options.monitor) lk_monitor_note_reported(reducer->options.monitor);
  }
  free(reducer->reduction.reason);
  reducer->reduction = (lk_ddp_reduction){0};
  return status;
}

lk_status lk_reduction_run(lk_reducer *reducer) {
  LK_SERIES();
  LK_NO_GRAD();
  lk_first_failure failure = {0};
  while (failure.status == LK_OK && reducer->reduction.launched < reducer->layout.bucket_count)
    lk_first_failure_note(&failure, lk_reduction_launch_bucket(reducer));
  if (failure.status != LK_OK && failure.status != LK_ERROR_COMM)
    lk_first_failure_note(&failure, lk_reduction_abandon(reducer, lk_error_message()));
  lk_first_failure_note(&failure, lk_reduction_finish(reducer));

  /* Whether a vote ends the job is for the ranks that have data to decide. */
  bool is_others_failure =
      reducer->reduction.is_shadow && reducer->reduction.has_group_error && !reducer->reduction.has_own_error;
  lk_first_failure_note(&failure, lk_reduction_end(reducer, NULL, failure.status == LK_OK));
  lk_status status = lk_first_failure_end(&failure);
  return is_others_failure ? LK_OK : status;
}
