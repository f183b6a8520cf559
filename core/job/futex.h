/* Each rank sleeps on a futex in its status, and whoever publishes something that it may be waiting for wakes
 * it. Waking a rank that is not asleep costs one load. */
#pragma once

#include "job/job.h"

void lk_futex_wake(lk_rank_status *rank);
/* Sleeps until this rank is woken or the time is up. It first calls `has_news`, at a moment after which no
 * wake-up can be missed, and does not sleep if that returns true. */
void lk_futex_wait(lk_rank_status *self, double seconds, bool (*has_news)(void *), void *data);
