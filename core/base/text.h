/* An lk_text builds reports in a fixed buffer. What does not fit is cut, and ends in "...". */
#pragma once

#include "base/macros.h"

#include <stdbool.h>
#include <stddef.h>

LK_BEGIN_C

typedef struct lk_text {
  char *characters;
  size_t capacity, length;
} lk_text;

lk_text lk_text_over(char *buffer, size_t capacity);
void lk_text_add(lk_text *text, const char *format, ...) LK_PRINTF(2, 3);
/* Adds "rank 2" or "ranks 0-1, 3", for the entries of `chosen` that are true. */
void lk_text_add_ranks(lk_text *text, const bool *chosen, int count);

LK_END_C
