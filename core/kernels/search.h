#pragma once

#include "base/macros.h"

#include <stdbool.h>
#include <stdint.h>

/* "search" finds where each value would be inserted in its row to keep that in order. There is at least one
 * value, but a row may be empty. */
typedef struct lk_search_arguments {
  int64_t rows, columns, count;
  bool after_equals;
  const void *sorted; /* [rows, columns] */
  const void *values; /* [rows, count] */
  int64_t *places;    /* [rows, count] */
} lk_search_arguments;

/* Says whether a value goes after an element. As in PyTorch, it does if either is NaN. */
#define LK_GOES_AFTER(value, element, after_equals) \
  (!((after_equals) ? (element) > (value) : (element) >= (value)))
