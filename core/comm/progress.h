/* Drives every outstanding call without blocking on any, so that calls in different lanes cannot deadlock on
 * their order. The script's thread does this whenever it waits; with a core to spare, a second thread does it
 * meanwhile. */
#pragma once

#include "comm/work.h"

void lk_progress_watch(lk_lane *lane);
/* Posts the call and queues it in its lane. */
lk_status lk_progress_submit(lk_work *work, bool async);
/* Does whatever can be done without waiting. */
void lk_progress_poll(void);
/* Returns once the work has finished, well or badly. */
void lk_progress_await(lk_work *work);
/* Fails the epoch's calls with the thread's message, and closes its links. */
void lk_progress_break_epoch(uint32_t epoch);
/* Fails if the script has launched a call on a GPU that some rank has yet to make. */
lk_status lk_progress_check_device_is_free(void);
/* For the control thread: ends the job if a call is waiting for a rank that has finished. */
void lk_progress_check_deserted(void);
/* Waits for the peers' last calls and for the devices, and closes their links. */
lk_status lk_progress_finish(void);
