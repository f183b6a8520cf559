#include "base/series.h"

static int64_t current, count;

int64_t lk_series_current(void) { return current; }

int64_t lk_series_enter(void) {
  int64_t outer = current;
  if (!outer) current = ++count;
  return outer;
}

void lk_series_leave(const int64_t *outer) { current = *outer; }
