/* One non-blocking step of a lane. The caller holds the progress lock. */
#pragma once

#include "comm/work.h"

/* Queues a call, and posts it if the board has room. */
lk_status lk_lane_submit(lk_lane *lane, lk_work *work);
/* Whether anything changed. Only the script's thread may touch a queued transport. */
bool lk_lane_advance(lk_lane *lane, bool on_script_thread);
/* The work at its head, if that waits only to be prepared. */
lk_work *lk_lane_unprepared(const lk_lane *lane);
bool lk_lane_is_idle(const lk_lane *lane);

/* Fails the lane's calls, present and future, with the thread's message. */
void lk_lane_break(lk_lane *lane);
/* The same, for a cause that the peers cannot see: they are told, since the script may catch its error. */
void lk_lane_drop_out(lk_lane *lane);
/* Breaks the lane if it waits for a rank that has ended or dropped out. */
void lk_lane_check_peers(lk_lane *lane);
/* Ends the job, and leaves the thread a message, if a rank has finished without making a call that this one
 * has made. Any thread may ask. */
bool lk_lane_check_deserted(const lk_lane *lane);
/* Fails if the lane is broken. */
lk_status lk_lane_status(const lk_lane *lane);
void lk_lane_disconnect(lk_lane *lane);
