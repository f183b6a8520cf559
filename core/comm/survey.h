/* One reader's copy of every rank's facts, and the reports that are made from it. Ranks and the launcher both
 * use it. */
#pragma once

#include "base/text.h"
#include "comm/job.h"

/* Zeroed at first. */
typedef struct lk_survey {
  const lk_job_head *head;
  int size;
  lk_rank_state states[LK_MAX_RANKS];
  lk_facts ranks[LK_MAX_RANKS];
  uint64_t versions[LK_MAX_RANKS];
  uint32_t answers_before[LK_MAX_RANKS];
  double deadline;
} lk_survey;

void lk_survey_refresh(lk_survey *survey, const lk_job_head *head);
/* Call it just before the ranks are asked. */
void lk_survey_expect_answers(lk_survey *survey);
/* True once every running rank has answered, or has had its time. */
bool lk_survey_is_complete(const lk_survey *survey);
bool lk_survey_any_is_held(const lk_survey *survey);
bool lk_survey_is_waiting(const lk_survey *survey, int rank);

/* Follows a rank's wait to those who wait for nobody: "rank 2", or "the other ranks" if it finds none. */
void lk_survey_name_late_ranks(const lk_survey *survey, int rank, lk_text *text);
/* These give each distinct line once, with its ranks, and begin it with a newline. They cut a long list
 * short. `chosen` is NULL for every rank. */
void lk_survey_describe_ranks(const lk_survey *survey, const bool *chosen, lk_text *text);
void lk_survey_describe_recent_calls(const lk_survey *survey, lk_text *text);
