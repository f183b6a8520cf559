/* What the script's thread does in a wait that has stalled: it publishes the wait, looks for a deadlock, and
 * enforces the timeout. These functions are members of comm's observer, and comm/observer.h says when each is
 * called. */
#pragma once

#include "comm/work.h"

void lk_stall_on_host(lk_channel *channel, const lk_work *work, double seconds_waited);
void lk_stall_on_device(lk_channel *suspect, double seconds_waited);
bool lk_stall_is_deadlock(void);
void lk_stall_confirm_deadlock(void);
void lk_stall_end(void);
void lk_stall_restart(void);
