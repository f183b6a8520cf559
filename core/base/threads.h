/* Cores, threads and time. */
#pragma once

#include "base/status.h"

#include <stdint.h>
#include <time.h>

LK_BEGIN_C

enum { LK_MAX_THREADS = 1024 };

/* The cores that this process can keep busy: those of its affinity mask, within its cgroup's quota. */
int lk_core_count(void);

/* The size of the OpenMP team that large CPU ops use. It never exceeds OMP_THREAD_LIMIT. */
int lk_thread_count(void);
lk_status lk_thread_count_set(int64_t count);

/* Starts a detached service thread that takes no signals. */
lk_status lk_thread_start(const char *name, void *(*run)(void *), void *data);

/* Monotonic seconds, comparable between the processes of one host. */
double lk_clock_now(void);
/* Seconds that are not negative, as system calls take them. */
struct timespec lk_clock_timespec(double seconds);
void lk_clock_sleep(double seconds);
/* Sleeps between the attempts of a poll, which count from 0: briefly at first, then ever longer. */
void lk_clock_back_off(int64_t attempt, double longest_seconds);

LK_END_C
