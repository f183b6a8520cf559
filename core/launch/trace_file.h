/* Gives each rank a log for its spans, and turns them all into one file in Chrome's trace format. */
#pragma once

#include "base/trace.h"
#include "comm/collective.h"

#include <stdio.h>

/* Zeroed, it traces nothing. */
typedef struct lk_trace_file {
  const char *path;
  FILE *file;
  double origin;
  int first_rank, log_count;
  int fds[LK_MAX_RANKS];
  lk_trace_log *logs[LK_MAX_RANKS];
} lk_trace_file;

/* `path` may be NULL. Close it even if this fails. */
lk_status lk_trace_file_open(lk_trace_file *trace, const char *path, int first_rank, int rank_count);
/* The descriptor for a rank to inherit, or -1. */
int lk_trace_file_log(const lk_trace_file *trace, int rank);
/* Once the ranks have gone: ends the spans that they left open. */
void lk_trace_file_cut_short(lk_trace_file *trace);
/* Writes the file. */
lk_status lk_trace_file_close(lk_trace_file *trace);
