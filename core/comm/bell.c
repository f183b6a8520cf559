/* How ranks sleep, and wake each other, on a word in the job's memory. */
#include "base/threads.h"
#include "comm/job.h"

#include <limits.h>
#include <linux/futex.h>
#include <sys/syscall.h>
#include <unistd.h>

void lk_bell_ring(lk_rank_status *rank) {
  if (atomic_load(&rank->sleepers) == 0) return;
  atomic_fetch_add(&rank->bell, 1);
  syscall(SYS_futex, &rank->bell, FUTEX_WAKE, INT_MAX, NULL, NULL, 0);
}

void lk_bell_sleep(double seconds, bool (*has_news)(void *), void *data) {
  lk_rank_status *self = &lk_job()->ranks[lk_job_rank()];
  atomic_fetch_add(&self->sleepers, 1);
  unsigned rings = atomic_load(&self->bell);
  struct timespec limit = lk_clock_timespec(seconds);
  if (!has_news(data)) syscall(SYS_futex, &self->bell, FUTEX_WAIT, rings, &limit, NULL, 0);
  atomic_fetch_sub(&self->sleepers, 1);
}
