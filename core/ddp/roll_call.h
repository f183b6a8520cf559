/* In a join, every reduction begins with a roll call: an all-gather in which each rank says which reduction
 * it is starting, or that it has run out of data. A rank that is starting one is active. */
#pragma once

#include "ddp/state.h"

enum { LK_DEEPEST_JOIN = 32 };

typedef struct lk_roll_answer {
  int64_t wrapper; /* This is the number of the reducer, or 0 if the rank has run out. */
  int64_t holding; /* Bit d is set if the reducer in the join of depth d has unreduced gradients here. */
  lk_reduction_label label;
} lk_roll_answer;

typedef struct lk_roll {
  lk_roll_answer first; /* This is the answer of `source`, the lowest active rank. */
  int source, active;
  /* For each depth, this counts the ranks that have run out but still hold unreduced gradients. */
  int holders[LK_DEEPEST_JOIN + 1];
} lk_roll;

lk_status lk_roll_call(const lk_reducer *reducer, const lk_roll_answer *own, lk_roll *out);
/* Tells the reducer's current reduction which ranks take part in it. */
void lk_roll_apply(lk_reducer *reducer, const lk_roll *called);
/* An active rank calls this to announce its reduction, and to learn who else is active. */
lk_status lk_roll_call_announce(lk_reducer *reducer);
/* An active rank calls this to announce that the counts of means are about to be compared. */
lk_status lk_roll_call_announce_counts(lk_reducer *reducer);
