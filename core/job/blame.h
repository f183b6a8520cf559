/* To blame a rank is to say that an error of this rank only follows from that rank's failure. The launcher
 * follows blame to find the first cause (watchdog/cause.h). A rank blames itself for an error that several
 * ranks raise together, which is then reported once.
 *
 * Blame is tied to one error message, because a script may catch that error and die later of another. */
#pragma once

/* Blames a rank for the error that this rank is about to raise. */
void lk_job_blame(int rank);
/* Blames a rank for the thread's current error message. */
void lk_blame_current_error(int rank);
/* The embedder calls this as it raises an error, to tie a pending lk_job_blame to the thread's message. */
void lk_blame_note_raise(void);
/* Returns the rank that was blamed for the error in a report, or -1. */
int lk_blame_find(const char *report);
