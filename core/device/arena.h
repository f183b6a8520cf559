/* An arena gets regions from a device, and gives them back. Its free list holds their unused blocks.
 *
 * Blocks merge only within a region. On a CPU an arena therefore extends its one region in place, and gives
 * back the pages inside free blocks. A GPU can do neither, so its regions grow with the arena, and go back
 * whole. */
#pragma once

#include "device/blocks.h"
#include "device/table.h"

LK_BEGIN_C

typedef struct lk_region {
  char *data;
  size_t size;
  lk_block end; /* This has no bytes and is never free, so every real block has one above it. */
  /* A bit is set for each granule whose pages were given back. The bits past the array are clear. */
  uint64_t *absent;
  size_t absent_words, absent_count;
  struct lk_arena *arena;
  struct lk_region *next;
} lk_region;

typedef struct lk_arena {
  lk_device *device;
  lk_free_list free;
  lk_region *regions; /* the latest first */
  size_t reserved;    /* the bytes of those regions, without the pages that were given back */
} lk_arena;

/* Asks the device for enough that a block of `size` bytes is free, and for more if `room` bytes allow. */
lk_status lk_arena_grow(lk_arena *arena, size_t size, size_t room);
/* Call this before using a block of a region that has absent granules. */
void lk_arena_note_use(const lk_block *block);

/* Returns how much lk_arena_shrink could give back. */
size_t lk_arena_spare(const lk_arena *arena);
/* Gives back `bytes` or as much as it can, and returns how much is still wanted. On a GPU this waits, so any
 * script code may run. */
size_t lk_arena_shrink(lk_arena *arena, size_t bytes);

LK_END_C
