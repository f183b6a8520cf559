/* These functions allocate host memory for bookkeeping, and count references. Tensor data comes from
 * device/memory.h. */
#pragma once

#include "base/status.h"

#include <stddef.h>
#include <stdlib.h>

LK_BEGIN_C

/* Sets the pointer at `address` to `count` zeroed items, to be given to free(). */
lk_status lk_heap_new(void *address, size_t count, size_t item_size);
#define LK_NEW(pointer, count) \
  lk_heap_new((void *)&(pointer), (size_t)(count), sizeof(__typeof__(*(pointer))))

/* Makes room for `count` items in a growing array. On failure the array is unchanged. */
lk_status lk_heap_reserve(void *address, size_t *capacity, size_t count, size_t item_size);
#define LK_RESERVE(pointer, capacity, count) \
  lk_heap_reserve((void *)&(pointer), &(capacity), (size_t)(count), sizeof(__typeof__(*(pointer))))

lk_status lk_heap_copy_string(const char *text, char **out);

/* Frees a local pointer when its block ends. */
#define LK_AUTO_FREE __attribute__((cleanup(lk_heap_cleanup)))
void lk_heap_cleanup(void *address);

/* This is the first member of anything counted that a lower layer must be able to release. Counts are not
 * atomic: one thread at a time calls into the runtime. */
typedef struct lk_counted {
  long references;
  void (*destroy)(struct lk_counted *);
} lk_counted;

static inline void lk_counted_release(lk_counted *object) {
  if (object && --object->references == 0) object->destroy(object);
}

LK_END_C
