/* Sends this rank's failure, and whom it blames, to its launcher and to the other hosts. */
#pragma once

#include <stdbool.h>

/* Returns false if no launcher will print the report. */
bool lk_failure_report(const char *report);
/* Has the launcher end the job because of the thread's message, even if the script goes on. */
void lk_failure_end_job(void);
