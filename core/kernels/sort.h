#pragma once

#include "base/macros.h"

#include <stdbool.h>
#include <stdint.h>

/* "sort" writes where the first `count` elements of each dense row's stable order are. No size is 0. */
typedef struct lk_sort_arguments {
  int64_t rows, columns, count;
  bool descending;
  const void *input;
  int64_t *positions; /* [rows, count] */
} lk_sort_arguments;

/* Says whether a must come before b, whatever their original positions. */
#define LK_SORTS_BEFORE(a, b, descending) ((descending) ? LK_SORTS_BELOW(b, a) : LK_SORTS_BELOW(a, b))
#define LK_SORTS_BELOW(a, b) (((a) == (a)) & !((a) >= (b)))
