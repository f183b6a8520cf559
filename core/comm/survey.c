#include "comm/survey.h"

#include "base/hash.h"
#include "base/threads.h"

#include <string.h>

static const double answer_seconds = 1;
enum { MOST_RANK_LINES = 12, MOST_HISTORIES = 5 };

void lk_survey_refresh(lk_survey *survey, const lk_job_head *head) {
  for (int rank = 0; rank < survey->size && head != survey->head; rank++) {
    survey->versions[rank] = 0;
    survey->ranks[rank] = (lk_facts){0};
  }
  survey->head = head;
  survey->size = head->settings.size;
  for (int rank = 0; rank < survey->size; rank++) {
    survey->states[rank] = (lk_rank_state)atomic_load(&head->ranks[rank].state);
    lk_activity_read(&head->ranks[rank].activity, &survey->versions[rank], &survey->ranks[rank]);
  }
}

void lk_survey_expect_answers(lk_survey *survey) {
  for (int rank = 0; rank < survey->size; rank++) survey->answers_before[rank] = survey->ranks[rank].answers;
  survey->deadline = lk_clock_now() + answer_seconds;
}

static bool has_answered(const lk_survey *survey, int rank) {
  return survey->ranks[rank].answers != survey->answers_before[rank];
}

bool lk_survey_is_complete(const lk_survey *survey) {
  for (int rank = 0; rank < survey->size; rank++) {
    if (survey->states[rank] == LK_RANK_RUNNING && !has_answered(survey, rank))
      return lk_clock_now() > survey->deadline;
  }
  return true;
}

bool lk_survey_any_is_held(const lk_survey *survey) {
  for (int rank = 0; rank < survey->size; rank++) {
    if (survey->states[rank] == LK_RANK_RUNNING && survey->ranks[rank].shell.held) return true;
  }
  return false;
}

bool lk_survey_is_waiting(const lk_survey *survey, int rank) {
  return survey->states[rank] == LK_RANK_RUNNING && survey->ranks[rank].wait.number != 0;
}

/* A rank that was frozen in a wait still claims to be waiting. */
static bool is_silent(const lk_survey *survey, int rank) {
  return survey->deadline > 0 && !has_answered(survey, rank);
}

static bool waits(const lk_survey *survey, int rank) {
  return survey->ranks[rank].wait.timed_out ||
         (lk_survey_is_waiting(survey, rank) && !is_silent(survey, rank));
}

void lk_survey_name_late_ranks(const lk_survey *survey, int rank, lk_text *text) {
  bool reached[LK_MAX_RANKS] = {0}, late[LK_MAX_RANKS] = {0}, any = false;
  int queue[LK_MAX_RANKS] = {rank}, queued = 1;
  reached[rank] = true;
  for (int i = 0; i < queued; i++) {
    for (int other = 0; other < survey->size; other++) {
      if (reached[other] || !survey->ranks[queue[i]].wait.awaited[other]) continue;
      reached[other] = true;
      if (waits(survey, other))
        queue[queued++] = other;
      else
        any = late[other] = true;
    }
  }
  if (any)
    lk_text_add_ranks(text, late, survey->size);
  else
    lk_text_add(text, "the other ranks");
}

static bool is_missed(const lk_survey *survey, int rank) {
  for (int other = 0; other < survey->size; other++) {
    const lk_wait *wait = &survey->ranks[other].wait;
    if (waits(survey, other) && !wait->all_arrived && wait->awaited[rank]) return true;
  }
  return false;
}

static void describe_rank(const lk_survey *survey, int rank, lk_text *text) {
  const lk_facts *facts = &survey->ranks[rank];
  const char *verb = facts->wait.timed_out ? "gave up waiting" : "waiting";
  if (survey->states[rank] != LK_RANK_RUNNING) {
    lk_text_add(text, survey->states[rank] == LK_RANK_FINISHED ? " has finished" : " has failed");
  } else if (!waits(survey, rank)) {
    lk_text_add(text, " %s%s", is_missed(survey, rank) ? "has not arrived; " : "",
                is_silent(survey, rank) ? "no answer (stopped, starting up, or cut off)" : facts->place);
  } else if (facts->wait.all_arrived) {
    lk_text_add(text, " %s for the end of %s", verb, facts->wait.call);
  } else {
    lk_text_add(text, " %s for ", verb);
    lk_text_add_ranks(text, facts->wait.awaited, survey->size);
    lk_text_add(text, " in %s", facts->wait.call);
  }
}

static void describe_history(const lk_survey *survey, int rank, lk_text *text) {
  if (!has_answered(survey, rank)) {
    lk_text_add(text, " unknown");
    return;
  }
  for (int i = 0; i < LK_RECENT_CALLS; i++) {
    const char *call = survey->ranks[rank].recent[i];
    if (call[0]) lk_text_add(text, "\n    %s", call);
  }
  if (text->length == 0) lk_text_add(text, " none");
}

typedef void describer(const lk_survey *survey, int rank, lk_text *text);

typedef struct line {
  char text[1024];
} line;

static line make_line(const lk_survey *survey, int rank, describer *describe) {
  line made;
  lk_text text = lk_text_over(made.text, sizeof made.text);
  describe(survey, rank, &text);
  return made;
}

/* The ranks that others wait for come first, so that a cut never hides them. */
static int order_ranks(const lk_survey *survey, const bool *chosen, int *order) {
  int count = 0;
  for (int pass = 0; pass < 2; pass++) {
    for (int rank = 0; rank < survey->size; rank++) {
      bool late = !waits(survey, rank) && is_missed(survey, rank);
      if ((!chosen || chosen[rank]) && late == (pass == 0)) order[count++] = rank;
    }
  }
  return count;
}

static void fold(const lk_survey *survey, const bool *chosen, describer *describe, int most, lk_text *text) {
  int order[LK_MAX_RANKS], count = order_ranks(survey, chosen, order), lines = 0, left = count;
  uint64_t hashes[LK_MAX_RANKS];
  bool untold[LK_MAX_RANKS] = {0};
  for (int i = 0; i < count; i++) {
    line made = make_line(survey, order[i], describe);
    hashes[i] = lk_hash_add(LK_HASH_START, made.text, strlen(made.text));
    untold[order[i]] = true;
  }
  for (int i = 0; i < count && lines < most; i++) {
    if (!untold[order[i]]) continue;
    bool alike[LK_MAX_RANKS] = {0};
    for (int other = i; other < count; other++) {
      if (hashes[other] != hashes[i]) continue;
      alike[order[other]] = true;
      untold[order[other]] = false;
      left--;
    }
    lk_text_add(text, "\n  ");
    lk_text_add_ranks(text, alike, survey->size);
    lk_text_add(text, ":%s", make_line(survey, order[i], describe).text);
    lines++;
  }
  if (left == 0) return;
  lk_text_add(text, "\n  not shown: ");
  lk_text_add_ranks(text, untold, survey->size);
}

void lk_survey_describe_ranks(const lk_survey *survey, const bool *chosen, lk_text *text) {
  fold(survey, chosen, describe_rank, MOST_RANK_LINES, text);
}

void lk_survey_describe_recent_calls(const lk_survey *survey, lk_text *text) {
  lk_text_add(text, "\nlast collectives:");
  fold(survey, NULL, describe_history, MOST_HISTORIES, text);
}
