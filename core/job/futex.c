#include "job/futex.h"

#include "base/threads.h"

#include <limits.h>
#include <linux/futex.h>
#include <sys/syscall.h>
#include <unistd.h>

void lk_futex_wake(lk_rank_status *rank) {
  if (atomic_load(&rank->sleepers) == 0) return;
  atomic_fetch_add(&rank->futex, 1);
  syscall(SYS_futex, &rank->futex, FUTEX_WAKE, INT_MAX, NULL, NULL, 0);
}

void lk_futex_wait(lk_rank_status *self, double seconds, bool (*has_news)(void *), void *data) {
  atomic_fetch_add(&self->sleepers, 1);
  unsigned wakeups = atomic_load(&self->futex);
  struct timespec limit = lk_clock_timespec(seconds);
  if (!has_news(data)) syscall(SYS_futex, &self->futex, FUTEX_WAIT, wakeups, &limit, NULL, 0);
  atomic_fetch_sub(&self->sleepers, 1);
}
