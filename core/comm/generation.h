/* Every group has separate channels in each generation, so a call can pair only with calls of its own
 * generation. A script starts in generation 0. Lines that are typed at a prompt run in another, and move to a
 * fresh one after a failure. That abandons whatever was out of step, communicators included. The prompt
 * chooses the numbers. */
#pragma once

#include "base/status.h"

#include <stdbool.h>
#include <stdint.h>

enum { LK_MAX_GENERATIONS = 1 << 16 };

uint32_t lk_generation(void);
/* In a typed generation, a call is not launched on a GPU until every rank has made it. A call that some rank
 * never makes can then be cancelled with no harm to any tensor. */
void lk_generation_set(uint32_t generation, bool is_typed);
bool lk_generation_is_typed(void);
/* lk_progress_cancel records its reason here. Only the latest cancellation is kept. */
void lk_generation_mark_cancelled(uint32_t generation, const char *reason);
/* Fails with that reason if the current generation is the one that was cancelled. */
lk_status lk_generation_check_cancelled(void);

/* The prompt reads this count of failed calls to learn that a generation may be out of step. */
uint64_t lk_job_failure_count(void);
void lk_job_count_failure(void);
