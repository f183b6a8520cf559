/* The watchdog explains why a job is not advancing, and ends waits that are hopeless.
 *
 * Terms
 *   stall           A wait that has lasted 20 ms. The rank then publishes it in its activity (stall.h).
 *   deadlock        A cycle in the wait-for graph of stalled ranks (deadlock.h).
 *   slow wait       A stall that has lasted long enough to be reported, but has not timed out (slow.h).
 *   late rank       A rank that others wait for, directly or through further waits, and that is not waiting.
 *   first cause     The failure from which the failures of other ranks follow (cause.h).
 *   control thread  A thread in each rank that answers for it while the script is busy (control.h).
 *
 * Invariants
 *   - deadlock.c, slow.c, report.c and cause.c are pure. They decide from a status snapshot, or from the
 *     launcher's list of outcomes, and read no clock, no shared memory and no global. The other files take
 * the snapshots and carry out the decisions.
 *   - A stale snapshot may delay the report of a deadlock, but never causes a false one.
 *   - A wait that is shorter than a stall publishes nothing and takes no snapshot.
 *
 * This header has the control thread's periodic work. */
#pragma once

#include "base/text.h"

/* Calls the locator. Any thread but the script's may do so. */
void lk_watchdog_locate_script(lk_text *place);
/* Asks every rank to publish where it is, and its latest calls. */
void lk_watchdog_ask(void);
/* Answers such questions, reports a slow wait, and ends the job if a channel is deserted. */
void lk_watchdog_tick(void);
