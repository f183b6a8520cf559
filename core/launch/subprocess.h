/* Runs a program to its end, or to a time limit, and keeps what it wrote. */
#pragma once

#include "base/status.h"

#include <stdbool.h>
#include <stddef.h>

LK_BEGIN_C

enum { LK_SUBPROCESS_BYTES = 1 << 20 };

/* If more is written than fits, the end is kept. */
typedef struct lk_subprocess_text {
  size_t length;
  char bytes[LK_SUBPROCESS_BYTES];
} lk_subprocess_text;

typedef struct lk_subprocess {
  int status; /* As in a shell, it is 128 + n after signal n. */
  bool timed_out;
  lk_subprocess_text output, errors;
} lk_subprocess;

/* `command` is a path and its arguments, ending in NULL. The program gets no input. It is killed if its
 * output is still open after `seconds`, or when the calling thread ends. Unless `warning` is 0, one that has
 * run out of time first gets that signal, and a moment to answer it. */
lk_status lk_subprocess_run(const char *const *command, double seconds, int warning, lk_subprocess *out);

LK_END_C
