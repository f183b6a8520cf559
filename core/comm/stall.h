/* What the script's thread does in a wait that has gone on for a while: it says what it waits for, looks for
 * a cycle, and keeps the deadline. A short wait does none of this. */
#pragma once

#include "comm/work.h"

/* Each follows an attempt at progress that found nothing to do, holds the progress lock, and breaks a lane if
 * the wait is hopeless. `work` is NULL in a wait for the whole lane. */
void lk_stall_on_host(lk_lane *lane, const lk_work *work, double seconds_waited);
/* `suspect` is the lane to answer for it if the device is not stuck in any one call. */
void lk_stall_on_device(lk_lane *suspect, double seconds_waited);
/* Whether it is about to end as one. Its peers may have left by then, but their leaving is not the cause. */
bool lk_stall_is_deadlock(void);
/* Breaks the lane of such a wait now. A peer that aborts its communicator may let the device go on, with no
 * data. */
void lk_stall_confirm_deadlock(void);
/* The wait has ended, or has made progress. */
void lk_stall_end(void);
/* The script has just been held, so its wait starts afresh. */
void lk_stall_excuse(void);
/* The call and who has yet to make it, as of now. With no lane, for a wait on a device. */
void lk_stall_describe(const lk_lane *lane, const lk_work *work, lk_wait *wait);
