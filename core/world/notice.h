/* A notice is a line of text that a rank posts once, while its script runs, for the others to read whenever
 * they like. Neither side waits, so ranks can compare something without knowing that all of them have it. */
#pragma once

#include "job/rank.h"

/* Call this at most once. */
lk_status lk_notice_post(const char *line);
/* `*out` is NULL if that rank has posted none, or if it has yet to arrive from another host. */
lk_status lk_notice_of(int rank, const char **out);
