/* Rounds in a recorded step (capture/capture.h). The graph has their buckets and their ballot. A replay
 * numbers the round, so that its calls are checked against the peers' as any round's are. */
#include "ddp/state.h"

#include "capture/collectives.h"
#include "capture/tensors.h"

#include <stdio.h>

typedef struct recorded_purpose {
  char part[32];
  lk_purpose purpose;
} recorded_purpose;

struct lk_recorded_reduction {
  lk_reducer *reducer;
  lk_reduction_kind kind;
  lk_averaging averaging;
  bool *used; /* by member */
  recorded_purpose *purposes;
  size_t purpose_count, purpose_capacity;
};

/* A new layout shows in the gradients' slots. */
static lk_fit fit_reduction(const void *state) {
  const lk_recorded_reduction *recorded = state;
  return recorded->reducer->averaging == recorded->averaging ? LK_FITS : LK_OUTDATED;
}

static lk_status repeat_reduction(void *state) {
  const lk_recorded_reduction *recorded = state;
  lk_reducer *reducer = recorded->reducer;
  for (int i = 0; i < reducer->count; i++) reducer->params[i].used = recorded->used[i];
  lk_reduction_begin(reducer, recorded->kind);
  for (size_t i = 0; i < recorded->purpose_count; i++) {
    const recorded_purpose *entry = &recorded->purposes[i];
    lk_purpose purpose = lk_reduction_purpose(reducer, entry->part);
    lk_captured_call_rename(entry->purpose.text, purpose.text);
  }
  reducer->used.is_unread = lk_used_map_is_summed(reducer);
  for (int i = 0; i < reducer->count; i++)
    reducer->used.counts[i] = recorded->used[i] * reducer->reduction.active;
  reducer->has_unchecked_flags = true;
  if (reducer->options.monitor)
    reducer->options.monitor->next_salt = (uint32_t)reducer->reduction.label.number;
  reducer->stats.reductions += (uint64_t)reducer->layout.bucket_count;
  reducer->stats.backwards += recorded->kind == LK_REDUCING_IN_BACKWARD;
  reducer->reduction = (lk_ddp_reduction){0};
  return LK_OK;
}

static void release_reduction(void *state) {
  lk_recorded_reduction *recorded = state;
  lk_reducer_release(recorded->reducer);
  free(recorded->used);
  free(recorded->purposes);
}

lk_status lk_reduction_record(lk_reducer *reducer) {
  static const lk_replay_hook_type type = {sizeof(lk_recorded_reduction), .fit = fit_reduction,
                                           .repeat = repeat_reduction, .destroy = release_reduction};
  lk_ddp_reduction *reduction = &reducer->reduction;
  if (!lk_is_capturing() || reduction->recorded || reduction->has_own_error) return LK_OK;
  if (reducer->options.check_finite)
    return lk_capture_refuse("use DDP's check_finite, which reads the gradients on the host");
  for (int i = 0; i < reducer->count; i++) {
    const lk_ddp_parameter *param = &reducer->params[i];
    LK_REQUIRE(param->used || !lk_used_map_is_summed(reducer),
               "a captured function cannot leave %s without a gradient, since the host would have to read "
               "whether another rank has one",
               param->name);
    lk_capture_note_gradient(param->leaf);
  }
  LK_AUTO_FREE bool *used = NULL;
  LK_TRY(LK_NEW(used, reducer->count));
  for (int i = 0; i < reducer->count; i++) used[i] = reducer->params[i].used;
  LK_TRY(lk_capture_add_hook(&type, &reduction->recorded));
  *reduction->recorded = (lk_recorded_reduction){reducer, (lk_reduction_kind)reduction->label.kind,
                                                 reducer->averaging, .used = used};
  used = NULL;
  reducer->references++;
  return LK_OK;
}

void lk_reduction_record_purpose(lk_recorded_reduction *recorded, const char *part,
                                 const lk_purpose *purpose) {
  if (LK_RESERVE(recorded->purposes, recorded->purpose_capacity, recorded->purpose_count + 1) != LK_OK) {
    lk_capture_spoil("it ran out of memory");
    return;
  }
  recorded_purpose *entry = &recorded->purposes[recorded->purpose_count++];
  snprintf(entry->part, sizeof entry->part, "%s", part);
  entry->purpose = *purpose;
}

bool lk_reducers_are_at_rest(void) {
  const lk_reducer *reducer = NULL;
  LIST_FOREACH(reducer, &lk_reducers, in_all) {
    if (reducer->join.depth > 0 || reducer->reduction.label.kind != LK_NOT_REDUCING || reducer->observer.run)
      return false;
  }
  return true;
}

static lk_status evict_held_gradients(const lk_reducer *reducer) {
  for (int i = 0; i < reducer->count; i++) LK_TRY(lk_capture_evict_held_gradient(reducer->params[i].leaf));
  return LK_OK;
}

lk_status lk_reducers_prepare_capture(void) {
  lk_status status = LK_OK;
  lk_monitor *monitor = NULL;
  LIST_FOREACH(monitor, &lk_monitors, in_all) lk_monitor_notice_writes(monitor);
  for (lk_reducer *reducer = LIST_FIRST(&lk_reducers), *next; reducer && status == LK_OK; reducer = next) {
    reducer->references++; /* evicting allocates, and so may run the collector */
    status = evict_held_gradients(reducer);
    next = LIST_NEXT(reducer, in_all);
    lk_reducer_release(reducer);
  }
  return status;
}
