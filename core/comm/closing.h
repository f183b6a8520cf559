/* Closes the communicators of channels. A GPU's communicator is closed in two steps, because closing one may
 * have to wait for the others. Only the script's thread calls these functions. */
#pragma once

#include "comm/group.h"

/* Starts to close the channel's communicators, and aborts them if it is broken. The caller holds the progress
 * lock. */
void lk_channel_disconnect(lk_channel *channel);
/* Disconnects a broken channel. If that aborts a GPU's communicator, it also breaks and disconnects those of
 * `channels` that have unfinished work on a GPU in the same generation. The caller holds the progress lock.
 */
void lk_channel_abort(lk_channel *failed, lk_channel *channels);
/* Waits, until a deadline, for the communicators that are closing. */
void lk_communicators_await_closed(void);
