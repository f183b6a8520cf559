/* A pool keeps freed objects of one size for reuse. A step frees and remakes hundreds of tensor headers, far
 * more than malloc's own fast cache holds. */
#pragma once

#include <stdlib.h>

/* AddressSanitizer must see every free. */
#ifdef __SANITIZE_ADDRESS__
enum { LK_POOL_CAPACITY = 0 };
#else
enum { LK_POOL_CAPACITY = 4096 };
#endif

typedef struct lk_pool {
  struct lk_pooled {
    struct lk_pooled *next;
  } * first;
  int count;
} lk_pool;

/* Returns NULL when memory has run out. The contents are unspecified. */
static inline void *lk_pool_take(lk_pool *pool, size_t bytes) {
  struct lk_pooled *object = pool->first;
  if (!object) return malloc(bytes);
  pool->first = object->next;
  pool->count--;
  return object;
}

static inline void lk_pool_give(lk_pool *pool, void *object) {
  if (pool->count == LK_POOL_CAPACITY) {
    free(object);
    return;
  }
  ((struct lk_pooled *)object)->next = pool->first;
  pool->first = object;
  pool->count++;
}
