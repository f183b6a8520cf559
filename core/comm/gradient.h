/* Collectives on tensors that may require a gradient. These functions wrap those of collective.h, and give
 * the result an autograd node.
 *
 * The backward of a collective is its dual, which sums what every rank's loss asks of a rank's input. The
 * reducer then averages, so together they give the gradient of one process, with no factor for the user to
 * supply.
 *
 *   all_gather and reduce_scatter are each other's duals. all_reduce and all_to_all are their own.
 *   broadcast has reduce, and the other ranks' inputs get zeros.
 *
 * The backward of any other collective, or of a reduction that is not a sum or an average, raises an error,
 * so that no gradient is dropped in silence. An in-place call on a leaf only changes the leaf's value. */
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
