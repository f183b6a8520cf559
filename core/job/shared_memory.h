#pragma once

#include "base/status.h"

#include <sys/resource.h>

/* Shared memory counts as a file, and growing one past `ulimit -f` kills the process, so the limit is checked
 * first. */
static inline lk_status lk_shared_memory_check(size_t bytes) {
  struct rlimit limit;
  if (getrlimit(RLIMIT_FSIZE, &limit) != 0 || bytes <= limit.rlim_cur) return LK_OK;
  return LK_FAIL(LK_ERROR_COMM, "shared memory needs %zu bytes, but `ulimit -f` allows %zu", bytes,
                 (size_t)limit.rlim_cur);
}
