/* The table in which ranks compare the terms of their losses, and the rules that check it. ddp/means.h
 * defines the terms. Counts and factors may be known only to a GPU, so recording and checking are both
 * kernels, and every back end compiles these same functions.
 *
 * Each rank fills its own row and leaves the others zero, so a sum of integers gives every rank all the rows.
 * A row has entries for this backward's terms, and then for those of the no_sync window before it. */
#pragma once

#include "base/macros.h"

#include <math.h>
#include <stdbool.h>
#include <stdint.h>

enum {
  LK_BACKWARD_ENTRIES = 32,
  LK_WINDOW_ENTRIES = 16,
  LK_ROW_ENTRIES = LK_BACKWARD_ENTRIES + LK_WINDOW_ENTRIES
};

/* A key is a line of the script, above this many bits that tell the terms of that line apart. */
enum { LK_KEY_LINE_SHIFT = 12 };

enum {
  LK_ENTRY_SUM = 1 << 0,   /* The term is an LK_TERM_SUM. */
  LK_ENTRY_OTHER = 1 << 1, /* It is an LK_TERM_OTHER. With neither flag, it is a mean. */
  LK_ENTRY_NONLINEAR = 1 << 2,
  LK_ENTRY_COVERED = 1 << 3,
  LK_ENTRY_UNEVEN = 1 << 4,  /* A Loader's shares differed, and the script did not allow for that. */
  LK_ENTRY_ALLOWED = 1 << 5, /* The script says that its loss allows for unequal counts. */
  LK_ENTRY_FLOAT64 = 1 << 6,
  LK_ENTRY_16_BIT = 1 << 7,
  LK_ENTRY_MIXED = 1 << 8,    /* Several terms had to share this entry, which is the last. */
  LK_ENTRY_INACTIVE = 1 << 9, /* The rank has failed or run out of data, and has no other entry. */
};

/* Where several terms are merged, the numbers are averages with irrational weights. Two ranks' averages are
 * then equal only if their sequences of values were, and a constant value stays exact. */
typedef struct lk_means_entry {
  uint32_t key; /* It is 0 in an entry that is not in use. */
  uint16_t flags;
  uint8_t cover; /* This is 1 + the place of the entry of the term's cover, or 0. */
  uint8_t merged;
  float runs, rows;
  double count, factor;
} lk_means_entry;

typedef struct lk_means_scalar {
  const void *data; /* If it is NULL, the entry's own value is kept. */
  bool is_float64;
} lk_means_scalar;

/* "means_record" adds an entry to a list, or merges it with the one that has its key. */
typedef struct lk_means_record_arguments {
  lk_means_entry *list;
  int capacity;
  lk_means_entry entry;
  lk_means_scalar count, factor;
} lk_means_record_arguments;

typedef enum lk_means_fault {
  LK_MEANS_RIGHT,
  LK_MEANS_IN_WINDOW,
  LK_MEANS_TOO_MANY,
  LK_MEANS_HAND_WRITTEN,
  LK_MEANS_NONLINEAR,
  LK_MEANS_REPEATED,
  LK_MEANS_MISSING,
  LK_MEANS_RESCALED,
} lk_means_fault;

typedef struct lk_means_result {
  int32_t fault;
  uint32_t key;
  int32_t member, other; /* These are the first member that has the term, and one that differs. */
} lk_means_result;

/* "means_check" gives each of this member's means its divisor, and looks for a term that is weighted wrongly.
 * All members reach the same result. */
typedef struct lk_means_check_arguments {
  const lk_means_entry *table; /* Its shape is [members, LK_ROW_ENTRIES]. */
  int members, member;
  double *divisors;        /* It may be NULL. A float32 fills the first half of its entry's place. */
  lk_means_result *result; /* It keeps the first fault. */
  uint8_t *flag;           /* A fault sets this error flag to the low bytes of `one`. */
  uint64_t one;
  int flag_bytes;
} lk_means_check_arguments;

/* Recording */

LK_SHARED double lk_means_read(lk_means_scalar scalar, double otherwise) {
  if (!scalar.data) return otherwise;
  return scalar.is_float64 ? *(const double *)scalar.data : (double)*(const float *)scalar.data;
}

LK_SHARED void lk_means_record(const lk_means_record_arguments *p) {
  lk_means_entry given = p->entry, *entry = p->list;
  given.count = lk_means_read(p->count, given.count);
  given.factor = lk_means_read(p->factor, given.factor);
  while (entry->key != 0 && entry->key != given.key && entry < p->list + p->capacity - 1) entry++;
  if (entry->key == 0) {
    *entry = given;
    return;
  }
  if (entry->merged < UINT8_MAX) entry->merged++;
  double weight = 1 / (1 + 0.7548776662466927 * entry->merged);
  entry->flags |= given.flags | (entry->key != given.key ? LK_ENTRY_MIXED : 0);
  entry->runs += (float)weight * (given.runs - entry->runs);
  entry->rows += (float)weight * (given.rows - entry->rows);
  entry->count += weight * (given.count - entry->count);
  entry->factor += weight * (given.factor - entry->factor);
}

/* Comparing one term across the active members */

/* A script's factor is rounded to float32 a few times, and a script's weight may be rounded to 16 bits. */
#define LK_SAME_FACTOR 1e-6
#define LK_ROUGHLY 1e-2

LK_SHARED bool lk_means_close(double a, double b, double tolerance) {
  return a == b || fabs(a - b) <= tolerance * LK_MIN(fabs(a), fabs(b));
}

typedef struct lk_means_comparison {
  int active, holders, first, other;
  unsigned flags;             /* These are the flags of any member that has the term. */
  double count, rows, factor; /* These are totals over those members. */
  bool ran_once, same_runs, same_rows, same_counts, close_counts, same_factors;
} lk_means_comparison;

/* A term is found by the first place of its list in a row, that list's length, and its key. */
typedef struct lk_means_place {
  int first, length;
  uint32_t key;
} lk_means_place;

LK_SHARED bool lk_means_is_active(const lk_means_check_arguments *p, int member) {
  return !(p->table[(int64_t)member * LK_ROW_ENTRIES].flags & LK_ENTRY_INACTIVE);
}

LK_SHARED const lk_means_entry *lk_means_find(const lk_means_check_arguments *p, int member,
                                              lk_means_place place) {
  const lk_means_entry *list = p->table + (int64_t)member * LK_ROW_ENTRIES + place.first;
  for (int i = 0; i < place.length && list[i].key != 0; i++) {
    if (list[i].key == place.key) return &list[i];
  }
  return 0;
}

LK_SHARED lk_means_comparison lk_means_compare(const lk_means_check_arguments *p, lk_means_place place) {
  lk_means_comparison all = {0, 0, -1, -1, 0, 0, 0, 0, true, true, true, true, true, true};
  const lk_means_entry *first = 0;
  for (int member = 0; member < p->members; member++) {
    if (!lk_means_is_active(p, member)) continue;
    const lk_means_entry *entry = lk_means_find(p, member, place);
    all.active++;
    if (entry && !first) first = entry, all.first = member;
    if (all.other < 0 && (!entry || entry->count != first->count || entry->rows != first->rows))
      all.other = member;
    if (!entry) continue;
    all.holders++;
    all.flags |= entry->flags;
    all.count += entry->count, all.rows += entry->rows, all.factor += entry->factor;
    all.ran_once = all.ran_once && entry->runs == 1;
    all.same_runs = all.same_runs && entry->runs == first->runs;
    all.same_rows = all.same_rows && entry->rows == first->rows;
    all.same_counts = all.same_counts && entry->count == first->count;
    all.same_factors = all.same_factors && lk_means_close(entry->factor, first->factor, LK_SAME_FACTOR);
    /* Counts this close may have been weighted by factors that were rounded to one value. */
    double resolution = entry->flags & LK_ENTRY_16_BIT ? 2 * LK_ROUGHLY : 10 * LK_SAME_FACTOR;
    all.close_counts = all.close_counts && lk_means_close(entry->count, first->count, resolution);
  }
  return all;
}

/* Returns whether the factors are `total` shared out in proportion to the counts, or to the rows. */
LK_SHARED bool lk_means_are_shares(const lk_means_check_arguments *p, lk_means_place place,
                                   const lk_means_comparison *all, double total) {
  bool of_counts = true, of_rows = true;
  for (int member = 0; member < p->members; member++) {
    const lk_means_entry *entry = lk_means_find(p, member, place);
    if (!entry) continue;
    of_counts = of_counts && lk_means_close(entry->factor * all->count, total * entry->count, LK_ROUGHLY);
    of_rows = of_rows && lk_means_close(entry->factor * all->rows, total * entry->rows, LK_ROUGHLY);
  }
  return of_counts || of_rows;
}

/* Returns whether a sum's factor differs between ranks. The factor of a rank that adds nothing is ignored,
 * unless it is the infinity that comes of dividing by no items. */
LK_SHARED bool lk_means_sum_is_rescaled(const lk_means_check_arguments *p, lk_means_place place) {
  const lk_means_entry *first = 0;
  for (int member = 0; member < p->members; member++) {
    const lk_means_entry *entry = lk_means_find(p, member, place);
    if (!entry || entry->factor == 0 || entry->factor != entry->factor) continue;
    if (fabs(entry->factor) > 1e300) return true;
    if (entry->count == 0) continue;
    double tolerance = entry->flags & LK_ENTRY_16_BIT ? 2 * LK_ROUGHLY : 10 * LK_SAME_FACTOR;
    if (first && !lk_means_close(entry->factor, first->factor, tolerance)) return true;
    first = first ? first : entry;
  }
  return false;
}

/* Returns whether every rank that has rows divides the term by their number, and those numbers differ. */
LK_SHARED bool lk_means_divides_by_rows(const lk_means_check_arguments *p, lk_means_place place) {
  const lk_means_entry *first = 0;
  bool rows_differ = false;
  for (int member = 0; member < p->members; member++) {
    const lk_means_entry *entry = lk_means_find(p, member, place);
    if (!entry || entry->rows == 0) continue;
    first = first ? first : entry;
    if (!lk_means_close(entry->factor * entry->rows, first->factor * first->rows, LK_SAME_FACTOR))
      return false;
    rows_differ = rows_differ || !lk_means_close(entry->factor, first->factor, 10 * LK_SAME_FACTOR);
  }
  return rows_differ;
}

/* The rules */

/* Returns whether every rank has the term as a linear mean that ran once, with the same factor. */
LK_SHARED bool lk_means_is_plain(const lk_means_comparison *all) {
  return !(all->flags & (LK_ENTRY_SUM | LK_ENTRY_OTHER | LK_ENTRY_NONLINEAR)) &&
         all->holders == all->active && all->ran_once && all->same_factors;
}

/* Checks a term that cannot be weighted, in a batch whose shares differ. */
LK_SHARED lk_means_fault lk_means_check_uneven(const lk_means_check_arguments *p, lk_means_place place,
                                               const lk_means_comparison *all) {
  bool is_everywhere = all->holders == all->active;
  if (is_everywhere && all->same_rows) return LK_MEANS_RIGHT; /* The Loader has another group. */
  if (all->flags & LK_ENTRY_OTHER)
    return lk_means_divides_by_rows(p, place) ? LK_MEANS_HAND_WRITTEN : LK_MEANS_RIGHT;
  if (is_everywhere && all->same_counts && all->same_runs)
    return LK_MEANS_RIGHT; /* It may be a regulariser. */
  if (all->flags & LK_ENTRY_SUM) {
    bool is_mean = all->same_runs ? lk_means_sum_is_rescaled(p, place) &&
                                        !lk_means_are_shares(p, place, all, all->factor)
                                  : all->same_factors;
    return is_mean ? LK_MEANS_HAND_WRITTEN : LK_MEANS_RIGHT;
  }
  if (all->flags & LK_ENTRY_NONLINEAR)
    return is_everywhere && all->same_runs ? LK_MEANS_NONLINEAR : LK_MEANS_RIGHT;
  if (all->flags & LK_ENTRY_COVERED) /* If the runs follow the rows, they are the items of the cover. */
    return is_everywhere && all->same_runs && all->same_factors ? LK_MEANS_REPEATED : LK_MEANS_RIGHT;
  if (!is_everywhere) {
    /* Beside empty ranks any factor is in proportion, so only the exact share counts as a weight. */
    return lk_means_are_shares(p, place, all, all->active) ? LK_MEANS_RIGHT : LK_MEANS_MISSING;
  }
  if (!all->same_factors && lk_means_are_shares(p, place, all, all->factor)) return LK_MEANS_RIGHT;
  return all->ran_once ? LK_MEANS_RESCALED : LK_MEANS_REPEATED;
}

LK_SHARED lk_means_fault lk_means_check_term(const lk_means_check_arguments *p, lk_means_place place,
                                             const lk_means_comparison *all) {
  bool is_in_window = place.first > 0, is_too_late = is_in_window || all->flags & LK_ENTRY_MIXED;
  if (lk_means_is_plain(all)) {
    if (!is_too_late || all->close_counts || all->flags & LK_ENTRY_ALLOWED) return LK_MEANS_RIGHT;
    return is_in_window ? LK_MEANS_IN_WINDOW : LK_MEANS_TOO_MANY;
  }
  bool is_suspect = all->flags & LK_ENTRY_UNEVEN && !(all->flags & LK_ENTRY_MIXED);
  return is_suspect ? lk_means_check_uneven(p, place, all) : LK_MEANS_RIGHT;
}

/* DDP divides by the number of ranks, so a rank's sum is divided by the average count. Equal counts keep
 * their bits. A weighted cover has changed the factors of what it covers, which is then left alone. */
LK_SHARED void lk_means_give_divisors(const lk_means_check_arguments *p) {
  const lk_means_entry *own = p->table + (int64_t)p->member * LK_ROW_ENTRIES;
  uint64_t weighted = 0; /* It has a bit for each value of `cover`. */
  for (int i = 0; i < LK_BACKWARD_ENTRIES && own[i].key != 0; i++) {
    lk_means_place place = {0, LK_BACKWARD_ENTRIES, own[i].key};
    lk_means_comparison all = lk_means_compare(p, place);
    bool has_weighted_cover = weighted >> own[i].cover & 1;
    bool is_weighted = lk_means_is_plain(&all) && !all.same_counts && !(all.flags & LK_ENTRY_MIXED);
    double divisor = is_weighted && !has_weighted_cover ? all.count / all.active : own[i].count;
    if (is_weighted || has_weighted_cover) weighted |= (uint64_t)2 << i;
    if (own[i].flags & LK_ENTRY_FLOAT64)
      p->divisors[i] = divisor;
    else
      *(float *)&p->divisors[i] = (float)divisor;
  }
}

LK_SHARED void lk_means_check_list(const lk_means_check_arguments *p, int member, int first, int length) {
  const lk_means_entry *list = p->table + (int64_t)member * LK_ROW_ENTRIES + first;
  for (int i = 0; i < length && list[i].key != 0; i++) {
    lk_means_place place = {first, length, list[i].key};
    int holder = 0;
    while (!lk_means_find(p, holder, place)) holder++;
    if (holder < member) continue; /* The term has already been checked. */
    lk_means_comparison all = lk_means_compare(p, place);
    lk_means_result result = {lk_means_check_term(p, place, &all), place.key, all.first,
                              LK_MAX(all.other, 0)};
    if (result.fault == LK_MEANS_RIGHT) continue;
    if (p->result->fault == LK_MEANS_RIGHT) *p->result = result;
    for (int byte = 0; byte < p->flag_bytes; byte++) p->flag[byte] = (uint8_t)(p->one >> 8 * byte);
  }
}

LK_SHARED void lk_means_check(const lk_means_check_arguments *p) {
  if (p->divisors) lk_means_give_divisors(p);
  for (int member = 0; member < p->members; member++) {
    lk_means_check_list(p, member, LK_BACKWARD_ENTRIES, LK_WINDOW_ENTRIES);
    lk_means_check_list(p, member, 0, LK_BACKWARD_ENTRIES);
  }
}
