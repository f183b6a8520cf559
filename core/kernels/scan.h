#pragma once

#include <stdbool.h>
#include <stdint.h>

/* "cumsum" sums, and "cumprod" multiplies, along the middle of a dense [outer, size, inner], of which no size
 * is 0. */
typedef struct lk_scan_arguments {
  int64_t outer, size, inner;
  bool reversed; /* from the end */
  const void *input;
  void *output;
} lk_scan_arguments;
