/* Injects faults on request, for tests and reproductions. */
#pragma once

#include "job/settings.h"

/* Schedules a fault. It does nothing if the fault is for another rank. */
lk_status lk_fault_arm(const lk_fault *fault);
/* Counts a call that is about to be posted, and injects the faults that are due. */
void lk_faults_before_call(lk_collective_kind kind, const lk_site *site);
/* Warns of faults that never became due, because a test would pass without its fault. */
void lk_faults_finish(void);
