/* Describes a wait of this rank, for the watchdog and the prompt. These functions set its `call`, `awaited`
 * and `all_arrived`, and zero the rest. The caller holds the progress lock. */
#pragma once

#include "comm/flight_recorder.h"

/* `work` is NULL in a wait for the whole channel, and both are NULL in a wait for a device. */
void lk_wait_describe(const lk_channel *channel, const lk_work *work, lk_wait *wait);
/* Describes a device wait by its stuck call or, if that is NULL, by the suspect's oldest unverified call. */
void lk_wait_describe_device(const lk_channel *suspect, const lk_flight_record *stuck, lk_wait *wait);
