/* Epochs. Every group has separate lanes in each, so a call can pair only with calls of its own epoch. A
 * script runs in epoch 0. What is typed at a prompt runs in another, and moves on to a fresh one after a
 * failure, which leaves behind whatever was out of step, communicators included. The prompt numbers them. */
#pragma once

#include "base/text.h"
#include "comm/activity.h"

enum { LK_MAX_EPOCHS = 1 << 16 };

uint32_t lk_job_epoch(void);
/* A typed call is not launched on a GPU until every rank has made it, so that one which is missing can be
 * cancelled with no harm to any tensor. */
void lk_job_set_epoch(uint32_t epoch, bool is_typed);
bool lk_job_is_typed(void);
/* Fails this rank's calls in an epoch, present and future. */
void lk_job_cancel(uint32_t epoch, const char *reason);
lk_status lk_job_check_cancelled(void);
/* Whether this rank may start a call in the current epoch. */
lk_status lk_job_check_epoch(void);

/* Does what can be done without waiting, and says whether any call is unfinished. */
bool lk_job_progress(void);
/* For the attendant: the innermost wait that has called it. */
bool lk_job_current_wait(lk_wait *wait, uint32_t *epoch);
uint64_t lk_job_failure_count(void);
void lk_job_count_failure(void);
void lk_job_describe_last_call(lk_text *text);
