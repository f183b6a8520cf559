/* Writes the reports about waits from a status snapshot. Every function here is pure.
 *
 * A report gives each distinct line once, with the ranks that it holds for. It cuts a long list short, and
 * puts the late ranks first so that the cut does not hide them. `rank` is the rank whose wait is being
 * reported. */
#pragma once

#include "job/snapshot.h"

void lk_report_deadlock(const lk_snapshot *snapshot, const bool *members, lk_text *text);
void lk_report_timeout(const lk_snapshot *snapshot, int rank, double timeout, lk_text *text);
void lk_report_slow_wait(const lk_snapshot *snapshot, int rank, double seconds, double timeout,
                         lk_text *text);
/* Says where every rank is, as the launcher does on SIGUSR1. */
void lk_report_status(const lk_snapshot *snapshot, lk_text *text);
