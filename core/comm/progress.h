/* Progress advances every outstanding call without blocking on any. The script's thread makes progress
 * whenever it waits. If a core is free, a communication thread does so in between. One mutex, the progress
 * lock, guards all channels, and these functions take it themselves. */
#pragma once

#include "comm/work.h"

/* Adds a new channel to those that progress advances. */
void lk_progress_watch(lk_channel *channel);
/* Fails if this rank may not start a call in the current generation. */
lk_status lk_progress_check_may_start(void);
/* Queues the call in its channel, and posts it. */
lk_status lk_progress_submit(lk_work *work, bool async);
/* Does whatever can be done without waiting. */
void lk_progress_poll(void);
/* Polls, and returns whether a call that all members agree on is still unfinished. */
bool lk_progress_poll_is_busy(void);
/* Returns once the work has finished or failed. This wait is a safepoint. */
void lk_progress_await(lk_work *work);
/* Describes the innermost wait that is running the safepoint handler. It returns false if there is none. */
bool lk_progress_current_wait(lk_wait *wait, uint32_t *generation);
/* Fails this rank's calls in a generation, present and future, and closes its communicators. */
void lk_progress_cancel(uint32_t generation, const char *reason);
/* Fails if the script has launched a call on a GPU that some rank has yet to make. */
lk_status lk_progress_check_device_is_free(void);
/* Ends the job if a call is waiting for a rank that has finished. The control thread calls this. */
void lk_progress_check_deserted(void);
/* Waits for the peers' last calls and for the devices, and closes all communicators. */
lk_status lk_progress_finish(void);
/* Breaks every channel, and aborts whatever is queued on GPUs. */
void lk_progress_abort(void);
