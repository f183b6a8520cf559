#pragma once

#include "base/macros.h"

#include <stdint.h>

/* "pick", registered for float64, sets each of `picks` with the function below. No size is 0. */
typedef struct lk_pick_arguments {
  int64_t rows, columns, count;
  const double *sums;  /* [rows, columns]: the running sums of the weights */
  const double *draws; /* [rows, count]: from 0 up to 1 */
  int64_t *picks;      /* [rows, count] */
} lk_pick_arguments;

/* Returns the first column whose running sum exceeds the draw's share of the whole. */
LK_SHARED int64_t lk_pick(const lk_pick_arguments *p, int64_t draw) {
  const double *sums = p->sums + draw / p->count * p->columns;
  int64_t low = 0, high = p->columns - 1;
  double point = p->draws[draw] * sums[high];
  while (low < high) {
    int64_t middle = (low + high) / 2;
    if (sums[middle] > point)
      high = middle;
    else
      low = middle + 1;
  }
  return low;
}
