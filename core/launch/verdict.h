/* The launcher's last words about a job that failed. */
#pragma once

#include "base/text.h"

typedef struct lk_outcome {
  int failed_as; /* 0 if it has not failed; else 1 for the first rank to fail, 2 for the second... */
  int blames;    /* once it has failed: see lk_job_blame. -1 for nobody */
  bool stopped;  /* by the launcher */
  bool finished;
  int exit_code, signal;
  char *report;     /* its error and traceback, or NULL */
  char trail[1024]; /* how far it had got, if a signal killed it */
} lk_outcome;

/* One line for the ranks that were only victims, and then each cause, the first one last. */
void lk_verdict_write(const lk_outcome *outcomes, int count, lk_text *text);
/* How one rank ended, for its log: nothing if it succeeded. */
void lk_verdict_write_own(const lk_outcome *outcome, int rank, lk_text *text);
