#include "device/arena.h"

#include "base/heap.h"

#include <sanitizer/asan_interface.h>
#include <string.h>

enum {
  GRANULE = 64 << 10, /* a multiple of the size of a page */
  GROWTH_STEP = 2 << 20,
  LEAST_FIXED_REGION = 16 << 20,
};

static size_t round_up(size_t bytes, size_t unit) { return LK_CEIL_DIV(bytes, unit) * unit; }

/* Growing */

/* Lists the region's last `size` bytes as free. */
static void add_at_end(lk_region *region, lk_block *block, size_t size) {
  block->data = region->end.data;
  block->size = size;
  region->size += size;
  region->end.data = region->data + region->size;
  region->arena->reserved += size;
  lk_free_list_add(&region->arena->free, block);
}

static lk_status extend(lk_region *region, size_t size) {
  lk_device *device = region->arena->device;
  const lk_block *last = region->end.below;
  size_t at_hand = last->list == &region->arena->free ? LK_MIN(last->size, size - 1) : 0;
  size_t more = round_up(size - at_hand, GROWTH_STEP);
  lk_block *block = NULL;
  LK_TRY(lk_block_new_below(&region->end, 0, &block));
  lk_status status = device->table->extend(device, region->data, region->size, region->size + more);
  if (status == LK_OK)
    add_at_end(region, block, more);
  else
    lk_block_delete(block);
  return status;
}

static lk_status add_region(lk_arena *arena, size_t size) {
  LK_AUTO_FREE lk_region *region = NULL;
  lk_block *block = NULL;
  void *data = NULL;
  LK_TRY(LK_NEW(region, 1));
  region->end.region = region;
  LK_TRY(lk_block_new_below(&region->end, 0, &block));
  lk_status status = arena->device->table->allocate(arena->device, size, &data);
  if (status != LK_OK) {
    lk_block_delete(block);
    return status;
  }
  region->end.data = region->data = data;
  region->arena = arena;
  region->next = arena->regions;
  arena->regions = region;
  add_at_end(region, block, size);
  region = NULL;
  return LK_OK;
}

lk_status lk_arena_grow(lk_arena *arena, size_t size, size_t room) {
  if (arena->device->table->extend) {
    if (arena->regions && extend(arena->regions, size) == LK_OK) return LK_OK;
    return add_region(arena, round_up(size, GROWTH_STEP));
  }
  /* Few large regions waste less than many exact ones, and what is left over serves longer sequences. */
  size_t ample = size + LK_MAX(size / 8, LK_MIN(size, arena->reserved));
  ample = LK_MAX(ample, LK_MAX(arena->reserved / 4, LEAST_FIXED_REGION));
  ample = LK_MIN(round_up(ample, GROWTH_STEP), room / GROWTH_STEP * GROWTH_STEP);
  lk_status status = ample > size ? add_region(arena, ample) : LK_ERROR_MEMORY;
  return status == LK_ERROR_MEMORY ? add_region(arena, size) : status;
}

/* Granules */

static bool is_absent(const lk_region *region, size_t granule) {
  return granule / 64 < region->absent_words && region->absent[granule / 64] >> granule % 64 & 1;
}

static size_t offset_of(const lk_block *block) { return (size_t)((char *)block->data - block->region->data); }

void lk_arena_note_use(const lk_block *block) {
  lk_region *region = block->region;
  size_t end = LK_CEIL_DIV(offset_of(block) + block->size, GRANULE);
  for (size_t granule = offset_of(block) / GRANULE; granule < end; granule++) {
    if (!is_absent(region, granule)) continue;
    region->absent[granule / 64] &= ~(UINT64_C(1) << granule % 64);
    region->absent_count--;
    region->arena->reserved += GRANULE;
  }
}

/* These are the granules that lie wholly inside a block. */
typedef struct granules {
  size_t first, end;
} granules;

static granules granules_inside(const lk_block *block) {
  return (granules){LK_CEIL_DIV(offset_of(block), GRANULE), (offset_of(block) + block->size) / GRANULE};
}

static lk_status cover_with_bits(lk_region *region) {
  size_t known = region->absent_words;
  LK_TRY(LK_RESERVE(region->absent, region->absent_words, LK_CEIL_DIV(region->size / GRANULE, 64)));
  memset(region->absent + known, 0, (region->absent_words - known) * sizeof *region->absent);
  return LK_OK;
}

/* It starts at the block's end, because a block is used from its beginning. */
static size_t discard_pages(const lk_block *block, size_t bytes) {
  lk_region *region = block->region;
  granules inside = granules_inside(block);
  if (inside.first >= inside.end || cover_with_bits(region) != LK_OK) return 0;
  size_t first = inside.end, count = 0;
  while (first > inside.first && count * GRANULE < bytes) {
    if (is_absent(region, --first)) continue;
    region->absent[first / 64] |= UINT64_C(1) << first % 64;
    count++;
  }
  lk_device *device = region->arena->device;
  if (count > 0)
    device->table->discard(device, region->data + first * GRANULE, (inside.end - first) * GRANULE);
  region->absent_count += count;
  region->arena->reserved -= count * GRANULE;
  return count * GRANULE;
}

/* Shrinking */

static bool is_unused(const lk_region *region) {
  return region->end.below->list == &region->arena->free && !region->end.below->below;
}

size_t lk_arena_spare(const lk_arena *arena) {
  size_t bytes = 0;
  if (!arena->device->table->discard) {
    for (const lk_region *region = arena->regions; region; region = region->next)
      bytes += is_unused(region) ? region->size : 0;
    return bytes;
  }
  for (const lk_block *block = lk_free_list_first(&arena->free); block && block->size >= GRANULE;
       block = lk_free_list_next(block)) {
    for (granules inside = granules_inside(block); inside.first < inside.end; inside.first++)
      bytes += is_absent(block->region, inside.first) ? 0 : GRANULE;
  }
  return bytes;
}

/* Returns SIZE_MAX if there is none that can go. The region leaves the arena first, because the release may
 * wait, and the arena may be used meanwhile. */
static size_t release_an_unused_region(lk_arena *arena) {
  lk_region **place = &arena->regions;
  while (*place && !is_unused(*place)) place = &(*place)->next;
  lk_region *region = *place;
  if (!region) return SIZE_MAX;
  *place = region->next;
  lk_free_list_remove(region->end.below);
  if (arena->device->table->host_memory) ASAN_UNPOISON_MEMORY_REGION(region->data, region->size);
  if (!arena->device->table->release(arena->device, region->data, region->size)) {
    region->next = arena->regions;
    arena->regions = region;
    lk_free_list_add(&arena->free, region->end.below);
    return SIZE_MAX;
  }
  size_t bytes = region->size - region->absent_count * GRANULE;
  arena->reserved -= bytes;
  lk_block_delete(region->end.below);
  free(region->absent);
  free(region);
  return bytes;
}

size_t lk_arena_shrink(lk_arena *arena, size_t bytes) {
  for (size_t released; bytes > 0 && (released = release_an_unused_region(arena)) != SIZE_MAX;)
    bytes -= LK_MIN(bytes, released);
  if (!arena->device->table->discard) return bytes;
  /* Best fit uses the largest blocks last. */
  for (const lk_block *block = lk_free_list_first(&arena->free); bytes > 0 && block && block->size >= GRANULE;
       block = lk_free_list_next(block)) {
    size_t discarded = discard_pages(block, bytes);
    bytes -= LK_MIN(bytes, discarded);
  }
  return bytes;
}
