/* Some work must go on after a failure. This keeps the first failure, so that it can be reported at the
 * end. */
#pragma once

#include "base/heap.h"

#include <string.h>

typedef struct lk_first_failure {
  lk_status status;
  char *message;
} lk_first_failure;

static inline void lk_first_failure_note(lk_first_failure *first, lk_status status) {
  if (first->status == LK_OK && status != LK_OK)
    *first = (lk_first_failure){status, strdup(lk_error_message())};
}

/* The message is missing only when the heap had no room for a copy of it. */
static inline const char *lk_first_failure_message(const lk_first_failure *first) {
  return first->message ? first->message : "out of memory";
}

/* Restores the first failure's message, and returns its status. */
static inline lk_status lk_first_failure_end(lk_first_failure *first) {
  if (first->status != LK_OK) lk_error_set("%s", lk_first_failure_message(first));
  free(first->message);
  first->message = NULL;
  return first->status;
}
