/* A join lets the ranks run different numbers of backwards. A rank that has run out of data answers roll
 * calls (ddp/roll_call.h) until no rank is active, and shadows each reduction that is announced. */
#include "ddp/roll_call.h"

#include "ddp/means.h"

static bool is_joined_beside(const lk_reducer *other, const lk_reducer *reducer) {
  return other->join.depth > 0 && other->options.group == reducer->options.group;
}

static bool has_unreduced(const lk_reducer *reducer) {
  for (int i = 0; i < reducer->count; i++) {
    if (lk_slot_of(&reducer->params[i])->unreduced) return true;
  }
  return false;
}

/* Gradients that accumulated in no_sync before the data ran out still count, once. Any others are stale. */
static lk_status shadow(lk_reducer *reducer, const lk_roll *called) {
  LK_TRY(lk_reducer_check_idle(reducer));
  if (!has_unreduced(reducer)) lk_reducer_discard_gradients(reducer);
  for (int i = 0; i < reducer->count; i++)
    reducer->params[i].used = lk_slot_of(&reducer->params[i])->unreduced;
  lk_reduction_begin(reducer, called->first.label.kind == LK_REDUCING_IN_SYNC ? LK_REDUCING_IN_SYNC
                                                                              : LK_REDUCING_IN_BACKWARD);
  reducer->reduction.label = called->first.label;
  reducer->reduction.is_shadow = true;
  lk_roll_apply(reducer, called);
  reducer->references++;
  lk_status status = lk_reduction_run(reducer);
  lk_reducer_release(reducer);
  return status;
}

static lk_roll_answer answer_when_out(const lk_reducer *reducer) {
  lk_roll_answer own = {0};
  const lk_reducer *other = NULL;
  LIST_FOREACH(other, &lk_reducers, in_all) {
    if (is_joined_beside(other, reducer) && has_unreduced(other))
      own.holding |= INT64_C(1) << other->join.depth;
  }
  return own;
}

/* Joins may be nested, so the announced reduction may be another reducer's. */
static lk_status shadow_until_all_are_out(lk_reducer *reducer) {
  for (;;) {
    lk_roll_answer own = answer_when_out(reducer);
    lk_roll called;
    LK_TRY(lk_roll_call(reducer, &own, &called));
    if (called.active == 0) return LK_OK;
    lk_reducer *announced = NULL;
    LIST_FOREACH(announced, &lk_reducers, in_all) {
      if (is_joined_beside(announced, reducer) && announced->number == called.first.wrapper) break;
    }
    LK_REQUIRE(announced, "rank %d is reducing DDP wrapper %lld, which is not in a join on this rank",
               called.source, (long long)called.first.wrapper);
    bool compares_counts = called.first.label.kind == LK_COMPARING_COUNTS;
    LK_TRY(compares_counts ? lk_means_shadow(announced) : shadow(announced, &called));
  }
}

lk_status lk_reducer_await_others(lk_reducer *reducer, int *finisher) {
  LK_REQUIRE(reducer->join.depth > 0, "the wrapper is not in a join");
  LK_TRY(lk_reducer_check_idle(reducer));
  lk_status status = shadow_until_all_are_out(reducer);
  if (status == LK_ERROR_COMM)
    lk_error_prefix("rank %d has run out of data, and can take part only in reductions", lk_job_rank());
  LK_TRY(status);
  *finisher = reducer->join.finisher;
  /* The ranks took different numbers of steps. They will be made equal, so they count on from one number. */
  for (int i = 0; i < reducer->count && *finisher >= 0; i++) {
    lk_slot_of(&reducer->params[i])->steps = (uint64_t)reducer->reduction_counts[0].count;
    lk_slot_of(&reducer->params[i])->discarded = false;
  }
  return *finisher >= 0 && reducer->options.monitor ? lk_monitor_forget_steps(reducer->options.monitor)
                                                    : LK_OK;
}

static void set_join(lk_reducer *reducer, lk_join join) {
  reducer->join = join;
  for (int i = 0; i < reducer->count; i++) {
    lk_grad_slot *slot = lk_slot_of(&reducer->params[i]);
    slot->keeps_carried = join.depth > 0 && !join.divide_by_active;
    lk_tensor_clear(&slot->carried);
  }
}

lk_status lk_reducer_begin_join(lk_reducer *reducer, bool divide_by_active) {
  LK_TRY(lk_reducer_check_idle(reducer));
  LK_REQUIRE(reducer->join.depth == 0, "the wrapper is already in a join");
  int depth = 1;
  const lk_reducer *other = NULL;
  LIST_FOREACH(other, &lk_reducers, in_all) {
    if (is_joined_beside(other, reducer)) depth = LK_MAX(depth, other->join.depth + 1);
  }
  LK_REQUIRE(depth <= LK_DEEPEST_JOIN, "joins may be nested only %d deep", LK_DEEPEST_JOIN);
  set_join(reducer, (lk_join){depth, divide_by_active, -1});
  return LK_OK;
}

void lk_reducer_end_join(lk_reducer *reducer) { set_join(reducer, (lk_join){0}); }
