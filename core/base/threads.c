#include "base/threads.h"

#include "base/quota.h"

#include <errno.h>
#include <inttypes.h>
#include <omp.h>
#include <pthread.h>
#include <sched.h>
#include <signal.h>
#include <string.h>

int lk_core_count(void) {
  cpu_set_t allowed;
  int cores = sched_getaffinity(0, sizeof allowed, &allowed) == 0 ? CPU_COUNT(&allowed) : omp_get_num_procs();
  double quota = lk_cpu_quota();
  return quota < cores ? LK_MAX((int)quota, 1) : cores;
}

int lk_thread_count(void) { return omp_get_max_threads(); }

lk_status lk_thread_count_set(int64_t count) {
  LK_REQUIRE(count >= 1 && count <= LK_MAX_THREADS,
             "the number of threads must be from 1 to %d, got %" PRId64, LK_MAX_THREADS, count);
  /* oneDNN divides a product among the threads that it is promised, and leaves the share of a missing one
   * unwritten. */
  omp_set_dynamic(0);
  omp_set_max_active_levels(1);
  omp_set_num_threads((int)LK_MIN(count, omp_get_thread_limit()));
  return LK_OK;
}

lk_status lk_thread_start(const char *name, void *(*run)(void *), void *data) {
  sigset_t all, previous;
  sigfillset(&all);
  pthread_sigmask(SIG_SETMASK, &all, &previous);
  pthread_t thread;
  int error = pthread_create(&thread, NULL, run, data);
  pthread_sigmask(SIG_SETMASK, &previous, NULL);
  if (error) return LK_FAIL(LK_ERROR_MEMORY, "cannot start the %s thread: %s", name, strerror(error));
  pthread_setname_np(thread, name);
  pthread_detach(thread);
  return LK_OK;
}

double lk_clock_now(void) {
  struct timespec now;
  clock_gettime(CLOCK_MONOTONIC, &now);
  return (double)now.tv_sec + 1e-9 * (double)now.tv_nsec;
}

struct timespec lk_clock_timespec(double seconds) {
  seconds = LK_MIN(seconds, 1e9); /* keeps infinity inside time_t */
  time_t whole = (time_t)seconds;
  return (struct timespec){whole, (long)((seconds - (double)whole) * 1e9)};
}

/* The time that nanosleep reports as left includes the timer's slack, so frequent signals could make it grow.
 */
void lk_clock_sleep(double seconds) {
  struct timespec end = lk_clock_timespec(lk_clock_now() + seconds);
  while (clock_nanosleep(CLOCK_MONOTONIC, TIMER_ABSTIME, &end, NULL) == EINTR) {
  }
}

void lk_clock_back_off(int64_t attempt, double longest_seconds) {
  lk_clock_sleep(LK_MIN(100e-6 * (double)(1 << LK_MIN(attempt, 20)), longest_seconds));
}
