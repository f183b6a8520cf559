/* This is a merge sort of candidates. When only a few of a row are wanted, the candidates are cut back to
 * that many whenever their buffer fills, and after that most elements cost one comparison. */
#include "kernels/sort.h"
#include "backends/cpu/element.h"
#include "base/heap.h"

#include <string.h>

enum { RUN = 8, LEAST_SLACK = 8 };

typedef struct entry {
  T value;
  int64_t position;
} entry;

static void insertion_sort(entry *entries, int64_t count, bool descending) {
  for (int64_t i = 1; i < count; i++) {
    entry next = entries[i];
    int64_t at = i;
    for (; at > 0 && LK_SORTS_BEFORE(next.value, entries[at - 1].value, descending); at--)
      entries[at] = entries[at - 1];
    entries[at] = next;
  }
}

static void merge_sort(entry *entries, int64_t count, bool descending, entry *spare) {
  if (count <= RUN) {
    insertion_sort(entries, count, descending);
    return;
  }
  int64_t half = count / 2;
  merge_sort(entries, half, descending, spare);
  merge_sort(entries + half, count - half, descending, spare);
  memcpy(spare, entries, (size_t)half * sizeof *spare);
  const entry *left = spare, *right = entries + half;
  entry *to = entries;
  while (left < spare + half && right < entries + count) {
    bool takes_right = LK_SORTS_BEFORE(right->value, left->value, descending);
    *to++ = *(takes_right ? right : left);
    right += takes_right;
    left += !takes_right;
  }
  memcpy(to, left, (size_t)(spare + half - left) * sizeof *left);
}

/* The rows are dealt out in shares, each with a buffer of `capacity` candidates and as many spare. */
typedef struct sorting {
  lk_sort_arguments sort;
  int64_t shares, capacity;
  entry *buffers;
} sorting;

static void sort_row(const sorting *job, int64_t row, entry *candidates) {
  const lk_sort_arguments sort = job->sort;
  const T *values = (const T *)sort.input + row * sort.columns;
  int64_t next = 0;
  for (int64_t held = 0; next < sort.columns; held = sort.count) {
    bool takes_all = held == 0;
    T worst = takes_all ? 0 : candidates[held - 1].value;
    for (; next < sort.columns && held < job->capacity; next++) {
      if (takes_all || LK_SORTS_BEFORE(values[next], worst, sort.descending))
        candidates[held++] = (entry){values[next], next};
    }
    merge_sort(candidates, held, sort.descending, candidates + job->capacity);
  }
  for (int64_t i = 0; i < sort.count; i++) sort.positions[row * sort.count + i] = candidates[i].position;
}

static void sort_shares(const void *context, int64_t first, int64_t end) {
  const sorting *job = context;
  int64_t rows = job->sort.rows;
  for (int64_t row = rows * first / job->shares; row < rows * end / job->shares; row++)
    sort_row(job, row, job->buffers + 2 * first * job->capacity);
}

static lk_status sort(lk_device *device, const void *arguments) {
  (void)device;
  const lk_sort_arguments *p = arguments;
  int64_t shares = LK_MIN(p->rows, lk_thread_count());
  int64_t capacity = LK_MIN(p->columns, 2 * p->count + LEAST_SLACK);
  LK_AUTO_FREE entry *buffers = NULL;
  LK_TRY(LK_NEW(buffers, 2 * shares * capacity));
  lk_cpu_parallel(shares, p->rows * (2 * p->columns + 16 * capacity), sort_shares,
                  &(sorting){*p, shares, capacity, buffers});
  return LK_OK;
}
LK_CPU_KERNEL("sort", sort);
