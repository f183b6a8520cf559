/* Collectives on tensors that may require a gradient. These functions wrap those of collective.h, and give
 * the result an autograd node.
 *
 * The backward of all_gather is a reduce_scatter, which sums what every rank's loss asks of a rank's rows.
 * The reducer then averages, so together they give the gradient of one process, with no factor for the user
 * to supply. The backward of any other collective raises an error, so that no gradient is dropped in silence.
 */
#pragma once

#include "comm/collective.h"

LK_BEGIN_C

typedef struct lk_differentiable {
  lk_work *work;
  struct lk_node *node; /* The first wait gives it to the result. It is NULL if no gradient is needed. */
} lk_differentiable;

lk_status lk_differentiable_start(lk_group *group, const lk_request *request, lk_differentiable *out);
lk_status lk_differentiable_wait(lk_differentiable *call, lk_tensor **result);
/* Zeroes the call. It is safe on one that is already zero. */
void lk_differentiable_release(lk_differentiable *call);

/* Starts a call and waits for it. */
lk_status lk_differentiable_collective(lk_group *group, const lk_request *request, lk_tensor **result);

LK_END_C
