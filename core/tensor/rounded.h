/* A rounded copy holds a float32 parameter's values in bfloat16, so that autocast need not convert them in
 * every forward. Autocast makes it, and a fused optimizer's kernel rewrites it along with the parameter. Only
 * GPUs keep them.
 *
 * The copy belongs to the parameter's storage. It is current while the storage's version is the one at which
 * it was set, so any other write outdates it. The invariant is that a current copy equals the rounded
 * parameter, at that place in the compute stream. A copy that a backward has saved is never rewritten. */
#pragma once

#include "tensor/layout.h"

LK_BEGIN_C

/* Returns whether the tensor is all of a storage that may have a rounded copy. */
bool lk_rounded_is_allowed(const lk_tensor *parameter);
/* Returns the storage's copy, borrowed, or NULL if it has none that is current. */
lk_storage *lk_rounded_current(const lk_storage *weights);
/* Declares that `copy` is current, and retains it. NULL drops the storage's copy. */
void lk_rounded_set(lk_storage *weights, lk_storage *copy);
/* Changes whether the storage may have a copy, unless it has been set to LK_ROUNDED_NEVER. */
void lk_rounded_set_policy(lk_storage *weights, lk_rounded_policy policy);
/* Queues the conversion of all the weights into `copy`. */
lk_status lk_rounded_fill(lk_storage *weights, lk_storage *copy);

LK_END_C
