/* A series is a stretch of work, such as one backward, whose collectives succeed or fail together. It may
 * have started several by the time that one of them turns out to be a mismatch. The peers have made only that
 * one, so the rest are withdrawn, and the ranks are in step again. Only the script's thread uses this. */
#pragma once

#include "base/macros.h"

#include <stdint.h>

LK_BEGIN_C

/* Returns the number of the open series, from 1, or 0 outside any. */
int64_t lk_series_current(void);

/* Makes the rest of the enclosing block a series, unless it is part of one already. */
#define LK_SERIES() \
  __attribute__((cleanup(lk_series_leave), unused)) const int64_t outer_series_ = lk_series_enter()
int64_t lk_series_enter(void);
void lk_series_leave(const int64_t *outer);

LK_END_C
