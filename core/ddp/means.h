/* Weighing means. A reducer averages the ranks' gradients, which is right only if each rank's mean covers as
 * many items. So a reducing backward begins by comparing the terms of the ranks' losses (autograd/terms.h),
 * and each mean that qualifies divides by the average count in place of its own. A backward that does not
 * reduce cannot communicate, so it only records its terms, for the next reduction to check.
 *
 * Every active rank makes the one comparison, whatever its terms and even if it has failed. The host never
 * reads the result on a GPU: a term that is weighted wrongly sets a flag in the ballot. */
#pragma once

#include "ddp/reducer.h"

LK_BEGIN_C

typedef struct lk_means lk_means;

/* What a Loader knows of the batch that the next backwards are for. */
typedef struct lk_batch_share {
  int64_t rows;       /* this rank's */
  bool is_uneven;     /* the ranks' shares differ */
  bool allows_uneven; /* the script says that its loss allows for that */
  lk_site loader;     /* where the Loader was made */
} lk_batch_share;

/* NULL for a batch that no Loader has shared. */
void lk_means_set_batch(const lk_batch_share *share);

/* Swaps every reducer's record of its no_sync window with a spare one, so that the backwards between two
 * calls leave no mark on it. */
void lk_means_swap_windows(void);

/* For the rest of the reducer. All of these do nothing if its means are not weighted. */

/* Once it has its buckets. */
lk_status lk_means_attach(lk_reducer *reducer);
void lk_means_free(lk_means *means);
/* Collective: the comparison that precedes a reduction with no backward. */
lk_status lk_means_sync(lk_reducer *reducer);
/* Collective: the part in a comparison of a rank that has run out of data. */
lk_status lk_means_shadow(lk_reducer *reducer);
/* Once a ballot has failed: fails with the cause, on every rank, if that was a term of the loss. */
lk_status lk_means_explain(const lk_reducer *reducer);

LK_END_C
