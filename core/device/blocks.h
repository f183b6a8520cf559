/* These functions cut a device's memory into blocks, and join them again.
 *
 * A region is one piece of memory that the device gave. Its blocks tile it, and each knows its neighbours. A
 * block that nobody uses is in a free list. Two neighbours are never in the same free list, because they are
 * merged when the second arrives. */
#pragma once

#include "base/status.h"

#include <stddef.h>
#include <stdint.h>

LK_BEGIN_C

/* A free list has 16 bins between powers of two. */
enum { LK_SMALLEST_BLOCK = 64, LK_BIN_COUNT = 64 * 16 };

typedef struct lk_block {
  void *data;
  size_t bytes; /* as requested, while it is in use */
  size_t size;  /* its share of the region */
  struct lk_region *region;
  struct lk_block *below, *above;
  struct lk_block_pool *pool; /* the pool that it will return to, or NULL */

  struct lk_free_list *list; /* This is NULL while it is in use. */
  struct lk_block *previous, *next;
  int bin;
} lk_block;

typedef struct lk_free_list {
  size_t bytes;
  uint64_t occupied[LK_BIN_COUNT / 64];
  lk_block *bins[LK_BIN_COUNT];
} lk_free_list;

/* Makes a block of the `size` bytes that end where `above` begins, and links it to its neighbours. */
lk_status lk_block_new_below(lk_block *above, size_t size, lk_block **out);
void lk_block_delete(lk_block *block);

/* Adds a block, and merges it with its neighbours in that list. The block's header may be freed. */
void lk_free_list_add(lk_free_list *list, lk_block *block);
void lk_free_list_remove(lk_block *block);

/* Returns the smallest block of at least `size` bytes, or NULL. */
lk_block *lk_free_list_best_fit(const lk_free_list *list, size_t size);
/* Takes the first `size` bytes of a free block out of its list, and leaves the rest there. */
lk_status lk_block_take(lk_block *block, size_t size, lk_block **out);

/* These visit a list from its largest bin down. Both return NULL at the end. */
lk_block *lk_free_list_first(const lk_free_list *list);
lk_block *lk_free_list_next(const lk_block *block);

LK_END_C
