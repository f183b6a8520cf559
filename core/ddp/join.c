/* Uneven numbers of batches. In a join each round begins with a roll call. A rank that has run out of data
 * answers them until no rank is active, and shadows each round that is announced. */
#include "ddp/state.h"

#include "ddp/means.h"
#include "ops/elementwise.h"
#include "tensor/copy.h"

enum { DEEPEST = 32 };

typedef struct answer {
  int64_t wrapper; /* whose round this rank is starting, or 0 if it has run out */
  int64_t holding; /* a bit for each depth of join whose wrapper has unreduced gradients here */
  lk_reduction_label label;
} answer;

typedef struct roll {
  answer leader; /* the lowest active rank's */
  int source, active;
  int holders[DEEPEST + 1]; /* by depth: the ranks that have run out, but have gradients left */
} roll;

static bool is_joined_beside(const lk_reducer *other, const lk_reducer *reducer) {
  return other->join.depth > 0 && other->options.group == reducer->options.group;
}

static lk_status call_roll(const lk_reducer *reducer, const answer *own, roll *out) {
  lk_group *group = reducer->options.group;
  LK_AUTO lk_tensor *sent = NULL;
  LK_AUTO lk_tensor *received = NULL;
  LK_TRY(lk_tensor_new(&(lk_shape){2, {1, sizeof *own / sizeof(int64_t)}}, LK_INT64, lk_device_cpu(), &sent));
  LK_TRY(lk_tensor_write(sent, own));
  lk_request request = {
      .kind = LK_ALL_GATHER, .tensor = sent, .purpose = "ddp:join, which asks who has run out of data"};
  LK_TRY(lk_collective(group, &request, &received));

  const answer *answers = lk_tensor_data(received);
  *out = (roll){0};
  for (int member = lk_group_size(group) - 1; member >= 0; member--) {
    for (int depth = 1; depth <= DEEPEST; depth++)
      out->holders[depth] += (int)(answers[member].holding >> depth & 1);
    if (answers[member].wrapper == 0) continue;
    out->leader = answers[member];
    out->source = lk_group_member(group, member);
    out->active++;
  }
  return LK_OK;
}

static void note_roll(lk_reducer *reducer, const roll *called) {
  reducer->reduction.source = called->source;
  reducer->reduction.active = called->active;
  reducer->reduction.contributors = called->active + called->holders[reducer->join.depth];
  if (called->active < lk_group_size(reducer->options.group)) reducer->join.finisher = called->source;
}

lk_status lk_join_announce(lk_reducer *reducer) {
  roll called;
  LK_TRY(call_roll(reducer, &(answer){reducer->number, 0, reducer->reduction.label}, &called));
  note_roll(reducer, &called);
  return LK_OK;
}

lk_status lk_join_announce_counts(lk_reducer *reducer) {
  roll called;
  return call_roll(reducer, &(answer){reducer->number, 0, {.kind = LK_COMPARING_COUNTS}}, &called);
}

/* A gradient from an earlier round is on every rank that contributes, so averaging it with the others' zeros
 * has shrunk it. */
lk_status lk_join_restore_carried(lk_reducer *reducer) {
  int size = lk_group_size(reducer->options.group), absent = size - reducer->reduction.contributors;
  for (int i = 0; i < reducer->count && reducer->join.depth > 0; i++) {
    lk_grad_slot *slot = lk_slot_of(&reducer->params[i]);
    LK_AUTO lk_tensor *carried = NULL;
    lk_tensor_move(&slot->carried, &carried);
    if (!carried || !slot->view || absent == 0 || reducer->join.divide_by_active) continue;
    LK_TRY(lk_elementwise_in_place(lk_formula_mul,
                                   (lk_operand[]){LK_TENSOR(carried), LK_REAL((double)absent / size)}));
    LK_TRY(lk_tensor_add(slot->view, carried));
  }
  return LK_OK;
}

static bool has_unreduced(const lk_reducer *reducer) {
  for (int i = 0; i < reducer->count; i++) {
    if (lk_slot_of(&reducer->params[i])->unreduced) return true;
  }
  return false;
}

/* What accumulated in no_sync before the data ran out still counts, once. Other gradients are stale. */
static lk_status shadow(lk_reducer *reducer, const roll *called) {
  LK_TRY(lk_reducer_check_idle(reducer));
  if (!has_unreduced(reducer)) lk_reducer_discard_gradients(reducer);
  for (int i = 0; i < reducer->count; i++)
    reducer->params[i].used = lk_slot_of(&reducer->params[i])->unreduced;
  lk_reduction_begin(reducer, called->leader.label.kind == LK_REDUCING_IN_SYNC ? LK_REDUCING_IN_SYNC
                                                                               : LK_REDUCING_IN_BACKWARD);
  reducer->reduction.label = called->leader.label;
  reducer->reduction.is_shadow = true;
  note_roll(reducer, called);
  reducer->references++;
  lk_status status = lk_reduction_run(reducer);
  lk_reducer_release(reducer);
  return status;
}

static answer answer_when_out(const lk_reducer *reducer) {
  answer own = {0};
  const lk_reducer *other = NULL;
  LIST_FOREACH(other, &lk_reducers, in_all) {
    if (is_joined_beside(other, reducer) && has_unreduced(other))
      own.holding |= INT64_C(1) << other->join.depth;
  }
  return own;
}

/* Joins may be nested, so the round may be another wrapper's. */
static lk_status shadow_until_all_are_out(lk_reducer *reducer) {
  for (;;) {
    answer own = answer_when_out(reducer);
    roll called;
    LK_TRY(call_roll(reducer, &own, &called));
    if (called.active == 0) return LK_OK;
    lk_reducer *announced = NULL;
    LIST_FOREACH(announced, &lk_reducers, in_all) {
      if (is_joined_beside(announced, reducer) && announced->number == called.leader.wrapper) break;
    }
    LK_REQUIRE(announced, "rank %d is reducing wrapper %lld, which is not in a join here", called.source,
               (long long)called.leader.wrapper);
    bool compares_counts = called.leader.label.kind == LK_COMPARING_COUNTS;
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
  LK_REQUIRE(depth <= DEEPEST, "joins may be nested only %d deep", DEEPEST);
  set_join(reducer, (lk_join){depth, divide_by_active, -1});
  return LK_OK;
}

void lk_reducer_end_join(lk_reducer *reducer) { set_join(reducer, (lk_join){0}); }
