/* How a process becomes a rank of the world, and how it stops being one. This layer is the only one that
 * knows all of job/, comm/, rendezvous/ and watchdog/, and it starts them in this order:
 *
 *   lk_job_join     1. It gives comm/ its observer.
 *                   2. It maps the launcher's job memory, or reads another launcher's variables.
 *                   3. It starts the control thread, if `lockstep run` started this process.
 *   lk_group_world  4. It holds the rendezvous, unless one launcher started every rank or the script has held
 * it.
 *                   5. It starts the control thread, if there are other ranks and step 3 did not.
 *                   6. It creates the world group.
 *
 * The last three steps wait until a group is first needed, so that a script can arrange the rendezvous
 * itself. Each step runs once. A rank ends by lk_job_finish, or else by lk_job_report_failure and
 * lk_job_abort. */
#pragma once

#include "comm/collective.h"

LK_BEGIN_C

lk_status lk_job_join(void);
lk_status lk_group_world(lk_group **out);
/* Makes a group, whose members are ordered by rank. Every rank of the world must call this, member or not. */
lk_status lk_group_new(const int64_t *ranks, int64_t count, lk_group **out);
/* Opens the device that this rank should compute on. It holds the rendezvous if only that can tell which. */
lk_status lk_job_device(lk_device **out);

/* Adds an optimizer step to this rank's trail, of which other hosts keep a copy. */
void lk_job_note_step(int64_t steps, const lk_site *site);

/* Completes this rank's outstanding collectives. Call it before a successful exit. */
lk_status lk_job_finish(void);
/* Stops whatever this rank has queued on GPUs. Call it before any other exit. */
void lk_job_abort(void);
/* Hands the cause of this rank's failure to the launcher. If it returns false, the caller must print it. */
bool lk_job_report_failure(const char *report);

LK_END_C
