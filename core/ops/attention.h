/* Scaled dot-product attention. */
#pragma once

#include "tensor/tensor.h"

LK_BEGIN_C

typedef struct lk_attention_options {
  double scale, dropout;
  bool causal; /* query i sees keys 0 to i */
} lk_attention_options;

/* softmax(query key' * scale + mask) value, for [..., L, E], [..., S, E] and [..., S, V]. The mask may be
 * NULL; a bool one is true where a query may look. A query that sees no key gives zeros. */
lk_status lk_attention(lk_tensor *query, lk_tensor *key, lk_tensor *value, lk_tensor *mask,
                       const lk_attention_options *options, lk_tensor **out);

LK_END_C
