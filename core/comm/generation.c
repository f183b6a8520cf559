#include "comm/generation.h"

#include <stdatomic.h>
#include <stdio.h>

static uint32_t current;
static bool typed;
static _Atomic uint64_t failures;
static struct {
  bool any;
  uint32_t generation;
  char reason[128];
} cancelled;

uint32_t lk_generation(void) { return current; }

bool lk_generation_is_typed(void) { return typed; }

void lk_generation_set(uint32_t generation, bool is_typed) {
  current = generation;
  typed = is_typed;
}

void lk_generation_mark_cancelled(uint32_t generation, const char *reason) {
  cancelled.any = true;
  cancelled.generation = generation;
  snprintf(cancelled.reason, sizeof cancelled.reason, "%s", reason);
}

lk_status lk_generation_check_cancelled(void) {
  return cancelled.any && cancelled.generation == current ? LK_FAIL(LK_ERROR_COMM, "%s", cancelled.reason)
                                                          : LK_OK;
}

uint64_t lk_job_failure_count(void) { return atomic_load(&failures); }

void lk_job_count_failure(void) { atomic_fetch_add(&failures, 1); }
