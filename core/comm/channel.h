/* The steps by which a channel posts, verifies and runs its calls. None of them blocks, and the caller holds
 * the progress lock. */
#pragma once

#include "comm/work.h"

/* Queues a call, and posts it if the board has room. */
lk_status lk_channel_submit(lk_channel *channel, lk_work *work);
/* Returns whether anything changed. Only the script's thread may drive a queued transport. */
bool lk_channel_advance(lk_channel *channel, bool on_script_thread);
/* Returns the oldest work if all that it lacks is lk_work_prepare, and otherwise NULL. */
lk_work *lk_channel_unprepared(const lk_channel *channel);
bool lk_channel_is_idle(const lk_channel *channel);

/* Fails the channel's calls, present and future, with the thread's message. */
void lk_channel_break(lk_channel *channel);
/* Breaks the channel for a cause that the peers cannot see. It tells them, because the script may catch its
 * error and leave them waiting. */
void lk_channel_drop_out(lk_channel *channel);
/* Breaks the channel if it waits for a rank that has ended or dropped out. */
void lk_channel_check_peers(lk_channel *channel);
/* Breaks it only if a rank has dropped out, which is cheaper to find. */
void lk_channel_check_dropouts(lk_channel *channel);
/* A channel is deserted if a member has finished its script without making a call that this rank has made. In
 * that case this sets the thread's message, and ends the job unless the call was typed. Any thread may ask.
 */
bool lk_channel_check_deserted(const lk_channel *channel);
/* Fails if the channel is broken. */
lk_status lk_channel_status(const lk_channel *channel);
