/* Finds cycles of waits, and never one that is not there.
 *
 * A waiting rank publishes a call that others must start before its wait can end. A rank that cannot start
 * that call before its own wait ends says so, naming the first rank's wait by its number. Each such claim
 * rests only on what its author knows of itself, so a circle of them is a deadlock however late the copies
 * are.
 *
 * One thing more is needed, because a stalled send is freed by the receiver's work on earlier calls: every
 * rank of the circle must try again after it has seen the circle, and say that it is still stuck. */
#pragma once

#include "comm/history.h"
#include "comm/survey.h"

/* Fills in `needed` and `needs`. `work` is NULL in a wait for the whole lane. */
void lk_cycle_needs_of_host(const lk_lane *lane, const lk_work *work, lk_wait *wait);
void lk_cycle_needs_of_device(const lk_past_call *stuck, lk_wait *wait);
void lk_cycle_find_held_up(const lk_survey *survey, const lk_blockage *blockage, uint32_t *holds_up);
/* The ranks that are on a cycle with this one. False if it is on none. */
bool lk_cycle_find(const lk_survey *survey, int rank, bool *members);
