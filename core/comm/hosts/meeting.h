/* How ranks that no one launcher joins become a job: those of other launchers, those that were started by
 * hand, and those of several hosts. They meet in a store, and no collective needs it afterwards.
 *
 * The lowest rank of each host is its porter. It gives the others there the job's memory, and every rank of
 * the job keeps a link to it, by which it notices their end and keeps a copy of their boards. The rest of
 * comm/ therefore reads one memory, wherever the ranks are. */
#pragma once

#include "store/store.h"

/* Acts once, before the world group is made; later calls only repeat the outcome. With a NULL store or a -1,
 * the launcher decides. The store must stay open for as long as the job runs. */
lk_status lk_job_meet(lk_store *store, int rank, int size);

/* Meeting changes this process's rank, memory and address. A thread that began earlier holds it off while it
 * reads those. */
void lk_meeting_hold_off(void);
void lk_meeting_allow(void);
