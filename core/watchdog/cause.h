/* Chooses the first cause of a failed job, and writes the launcher's last report. Every function here is
 * pure. The input is the launcher's snapshot of how the ranks ended, with one outcome for each rank. */
#pragma once

#include "base/text.h"

typedef struct lk_outcome {
  int failed_as; /* It is 1 for the first rank to fail, 2 for the second, and 0 for one that has not. */
  int blames;    /* A rank that has failed blames this rank (job/blame.h), or -1. */
  bool stopped;  /* The launcher stopped it. */
  bool finished;
  int exit_code, signal;
  char *report;     /* This holds its error and traceback, or is NULL. */
  char trail[1024]; /* If a signal killed it, this says how far it had got. */
} lk_outcome;

/* Follows blame from a failed rank, and returns the failed rank whose report explains it. */
int lk_cause_find(const lk_outcome *outcomes, int count, int rank);
/* Writes one line for the ranks that only suffered from others' failures, and then each cause. The first
 * cause comes last, where the user will see it. */
void lk_cause_report(const lk_outcome *outcomes, int count, lk_text *text);
/* Says how one rank ended, for its log. It adds nothing if the rank succeeded. */
void lk_cause_describe_own_end(const lk_outcome *outcome, int rank, lk_text *text);
