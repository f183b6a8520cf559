/* These functions compute scaled dot-product attention. */
#pragma once

#include "kernels/attention.h"

LK_BEGIN_C

/* Computes softmax(query key' * scale + mask) value, for [..., L, E], [..., S, E] and [..., S, V]. The mask
 * may be NULL; a bool one is true where a query may look. A query that sees no key gives zeros. */
lk_status lk_attention(lk_tensor *query, lk_tensor *key, lk_tensor *value, lk_tensor *mask,
                       const lk_attention_options *options, lk_tensor **out);

/* Computes the same result from other ops, for a call that no fused kernel takes, a mask that needs a
 * gradient, or empty tensors. `scores` is the shape [batch..., queries, keys]. */
lk_status lk_attention_composed(lk_tensor *query, lk_tensor *key, lk_tensor *value, lk_tensor *mask,
                                const lk_attention_options *options, const lk_shape *scores, lk_tensor **out);

LK_END_C
