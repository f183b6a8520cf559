/* These functions count cores, start threads and tell the time. */
#pragma once

#include "base/status.h"

#include <stdint.h>
#include <time.h>

LK_BEGIN_C

enum { LK_MAX_THREADS = 1024 };

/* Returns the cores that this process can keep busy: those of its affinity mask, within its cgroup's
 * quota. */
int lk_core_count(void);

/* Returns the size of the OpenMP team that large CPU ops use. It never exceeds OMP_THREAD_LIMIT. */
int lk_thread_count(void);
lk_status lk_thread_count_set(int64_t count);

/* Starts a detached service thread that takes no signals. */
lk_status lk_thread_start(const char *name, void *(*run)(void *), void *data);

/* Returns monotonic seconds, which are comparable between the processes of one host. */
double lk_clock_now(void);
/* Converts seconds, which must not be negative, to the form that system calls take. */
struct timespec lk_clock_timespec(double seconds);
void lk_clock_sleep(double seconds);
/* Sleeps between the attempts of a poll, which count from 0: briefly at first, then ever longer. */
void lk_clock_back_off(int64_t attempt, double longest_seconds);

LK_END_C
