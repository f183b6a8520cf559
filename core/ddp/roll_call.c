#include "ddp/roll_call.h"

#include "tensor/copy.h"

lk_status lk_roll_call(const lk_reducer *reducer, const lk_roll_answer *own, lk_roll *out) {
  lk_group *group = reducer->options.group;
  LK_AUTO lk_tensor *sent = NULL;
  LK_AUTO lk_tensor *received = NULL;
  LK_TRY(lk_tensor_new(&(lk_shape){2, {1, sizeof *own / sizeof(int64_t)}}, LK_INT64, lk_device_cpu(), &sent));
  LK_TRY(lk_tensor_write(sent, own));
  lk_request request = {
      .kind = LK_ALL_GATHER, .tensor = sent, .purpose = "ddp:join, which asks who has run out of data"};
  LK_TRY(lk_collective(group, &request, &received));

  const lk_roll_answer *answers = lk_tensor_data(received);
  *out = (lk_roll){0};
  for (int member = lk_group_size(group) - 1; member >= 0; member--) {
    for (int depth = 1; depth <= LK_DEEPEST_JOIN; depth++)
      out->holders[depth] += (int)(answers[member].holding >> depth & 1);
    if (answers[member].wrapper == 0) continue;
    out->first = answers[member];
    out->source = lk_group_member(group, member);
    out->active++;
  }
  return LK_OK;
}

void lk_roll_apply(lk_reducer *reducer, const lk_roll *called) {
  reducer->reduction.source = called->source;
  reducer->reduction.active = called->active;
  reducer->reduction.contributors = called->active + called->holders[reducer->join.depth];
  if (called->active < lk_group_size(reducer->options.group)) reducer->join.finisher = called->source;
}

lk_status lk_roll_call_announce(lk_reducer *reducer) {
  lk_roll called;
  LK_TRY(lk_roll_call(reducer, &(lk_roll_answer){reducer->number, 0, reducer->reduction.label}, &called));
  lk_roll_apply(reducer, &called);
  return LK_OK;
}

lk_status lk_roll_call_announce_counts(lk_reducer *reducer) {
  lk_roll called;
  return lk_roll_call(reducer, &(lk_roll_answer){reducer->number, 0, {.kind = LK_COMPARING_COUNTS}}, &called);
}
