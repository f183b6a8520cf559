/* A reducer averages the ranks' gradients, which is right only if every rank's mean covers as many items.
 * This part of it weighs each mean by its count.
 *
 * A term is a scalar mean or sum in the loss (autograd/terms.h). Its count is its number of items, and its
 * factor is the derivative of the loss by it. A reducing backward begins with a comparison: the ranks
 * all-reduce a table that has an entry for each of their terms. Each mean that qualifies then gets a divisor,
 * the average of the ranks' counts, and divides by that in place of its own count. A backward in no_sync
 * cannot communicate, so it only adds its terms to the window, a list that the next comparison checks.
 *
 * The invariant is that every active rank makes exactly one comparison, of a fixed size, before each
 * reduction, whatever its terms and even if it has failed. All ranks reach the same result from the table. On
 * a GPU the host does not wait for it: a term that cannot be weighted sets an error flag. */
#pragma once

#include "ddp/reducer.h"

LK_BEGIN_C

typedef struct lk_means lk_means;

/* This is what a Loader knows of the batch that the next backwards are for. */
typedef struct lk_batch_share {
  int64_t rows;       /* This rank has this many rows. */
  bool is_uneven;     /* The ranks have different numbers of rows. */
  bool allows_uneven; /* The script says that its loss allows for that. */
  lk_site loader;     /* The Loader was made here. */
} lk_batch_share;

/* `share` is NULL for a batch that no Loader has shared. */
void lk_means_set_batch(const lk_batch_share *share);

/* Swaps every reducer's window with a spare one, so that the backwards between two calls leave no mark on
 * it. */
void lk_means_swap_windows(void);

/* The rest are for the reducer's own files. They do nothing if its means are not weighted. */

/* This must be called once the reducer has its buckets. */
lk_status lk_means_attach(lk_reducer *reducer);
/* Makes the comparison before a reduction that has no backward. It is collective. */
lk_status lk_means_sync(lk_reducer *reducer);
/* Takes part in a comparison, on a rank that has run out of data. It is collective. */
lk_status lk_means_shadow(lk_reducer *reducer);
/* Is called when an error flag is set. If a term of the loss set it, this fails with the cause on every
 * rank. */
lk_status lk_means_explain(const lk_reducer *reducer);

LK_END_C
