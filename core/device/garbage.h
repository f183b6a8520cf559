/* The embedder's garbage collector cannot see the bytes of tensors, so these functions decide when it runs.
 * Live bytes are those that tensors hold, whether the tensors are reachable or garbage. */
#pragma once

#include "base/macros.h"

#include <stdbool.h>
#include <stddef.h>

LK_BEGIN_C

/* Each device has one of these, which starts as zeros. Its allocator keeps `now`. */
typedef struct lk_live_bytes {
  size_t now;
  size_t recent_need; /* the most that was reachable lately */
  size_t watermark;   /* They may not pass this without a collection. */
  size_t trough;      /* the least since the last collection */
  size_t crest;       /* the most in this step */
  size_t floor;       /* what is reachable between steps */
} lk_live_bytes;

/* Both may run any finalizer. Call the second before allocating `bytes`. */
void lk_garbage_collect(bool full);
void lk_garbage_collect_if_due(lk_live_bytes *live, size_t bytes);
/* Call this when that allocation has failed. */
void lk_garbage_forget_need(lk_live_bytes *live);

LK_END_C
