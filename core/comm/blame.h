/* Ties lk_job_blame to one error. A script may catch that error, and die later of a cause of its own. */
#pragma once

/* The same as lk_job_blame, for the thread's current message. */
void lk_blame_current_error(int rank);
/* The embedder calls this as it raises the thread's message, which a waiting lk_job_blame was meant for. */
void lk_blame_note_raise(void);
/* The rank that is to blame for the error in a report, or -1. */
int lk_blame_find(const char *report);
