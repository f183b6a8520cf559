/* Derives the inputs of deadlock.h from this rank's own channels and flight recorder. Each answer errs on the
 * side of no deadlock. The caller holds the progress lock. */
#pragma once

#include "comm/flight_recorder.h"

/* These fill in the wait's `needed` and `needs`. `work` is NULL in a wait for the whole channel. */
void lk_needs_of_host(const lk_channel *channel, const lk_work *work, lk_wait *wait);
void lk_needs_of_device(const lk_flight_record *stuck, lk_wait *wait);
/* This is an lk_is_withheld whose context is the rank's lk_blockage. */
bool lk_needs_is_withheld(const lk_call_id *id, const void *blockage);
