#include "device/memory.h"

#include "base/embedder.h"
#include "base/heap.h"
#include "device/capturing.h"

#include <sanitizer/asan_interface.h>
#include <stdint.h>

enum {
  SMALLEST_BLOCK = 64,
  STEP_BITS = 4, /* 16 sizes between powers of two, so rounding wastes at most 6% */
  STEPS = 1 << STEP_BITS,
  CLASS_COUNT = 64 * STEPS,
  /* A small model is a sixth faster if its garbage does not push it out of the cache. */
  EAGER_HEADROOM = 1 << 20,
  PATIENT_HEADROOM = 4 << 20,
  LEAST_CACHE = 16 << 20,
};

typedef struct lk_allocator {
  lk_memory_stats stats;
  size_t limit;
  size_t recent_need; /* the most that was reachable lately */
  size_t watermark;   /* live bytes may not pass this without a collection */
  lk_block *cached[CLASS_COUNT];
  lk_block_pool *open_pool;
  size_t pooled; /* the bytes of idle blocks in pools */
} lk_allocator;

struct lk_block_pool {
  lk_block *idle;
  size_t lent; /* blocks */
  bool is_dissolved;
};

static size_t least_headroom = EAGER_HEADROOM;

void lk_memory_note_collector_heap(size_t bytes) {
  least_headroom = LK_MIN(LK_MAX(bytes, EAGER_HEADROOM), PATIENT_HEADROOM);
}

lk_status lk_allocator_create(lk_device *device) {
  LK_TRY(LK_NEW(device->allocator, 1));
  device->allocator->limit = device->capacity;
  device->allocator->watermark = least_headroom;
  return LK_OK;
}

static int class_of(size_t bytes) {
  size_t units = (LK_MAX(bytes, 1) - 1) / SMALLEST_BLOCK;
  if (units < STEPS) return (int)units;
  int shift = 63 - __builtin_clzll(units) - STEP_BITS;
  return shift * STEPS + (int)(units >> shift);
}

static size_t size_of(int size_class) {
  int shift = LK_MAX(size_class / STEPS - 1, 0);
  return ((size_t)(size_class - shift * STEPS + 1) << shift) * SMALLEST_BLOCK;
}

/* Lets AddressSanitizer see through the cache: only the first `usable` bytes may be touched. */
static void expose(const lk_device *device, const lk_block *block, size_t usable) {
  if (!device->table->host_memory) return;
  ASAN_POISON_MEMORY_REGION(block->data, size_of(block->size_class));
  ASAN_UNPOISON_MEMORY_REGION(block->data, usable);
}

void lk_memory_empty_cache(lk_device *device) {
  if (lk_is_capturing() && !device->table->host_memory) return; /* freeing waits for the device */
  lk_allocator *allocator = device->allocator;
  for (int size_class = 0; size_class < CLASS_COUNT; size_class++) {
    for (lk_block *block; (block = allocator->cached[size_class]);) {
      allocator->cached[size_class] = block->next_cached;
      expose(device, block, size_of(size_class));
      device->table->release(device, block->data, size_of(size_class));
      free(block);
    }
  }
  allocator->stats.cached = 0;
}

lk_memory_stats lk_memory_get_stats(const lk_device *device) {
  lk_memory_stats stats = device->allocator->stats;
  stats.cached += device->allocator->pooled;
  return stats;
}

void lk_memory_set_limit(lk_device *device, size_t bytes) {
  lk_allocator *allocator = device->allocator;
  allocator->limit = LK_MIN(bytes, device->capacity);
  if (allocator->stats.live + allocator->stats.cached > allocator->limit) lk_memory_empty_cache(device);
}

static void collect(bool full) {
  const lk_embedder *embedder = lk_embedder_get();
  if (embedder->collect) embedder->collect(full);
}

/* Most dead tensors are young, so a cheap collection usually makes room. The mark then follows what is really
 * reachable: it rises at once and sinks slowly, so that a step's trough does not cost a full collection at
 * its peak. */
static void collect_for(lk_allocator *allocator, size_t bytes) {
  collect(false);
  size_t need = allocator->stats.live + bytes;
  if (need + least_headroom / 4 > allocator->watermark) {
    collect(true);
    need = allocator->stats.live + bytes;
  } else {
    need = LK_MIN(need, allocator->recent_need); /* it may count old garbage, which must not raise the mark */
  }
  if (need < allocator->recent_need) need = allocator->recent_need - (allocator->recent_need - need) / 32;
  allocator->recent_need = need;
  allocator->watermark = need + LK_MAX(need / 10, least_headroom);
}

static lk_block *take_from_pool(lk_allocator *allocator, int size_class) {
  lk_block **place = &allocator->open_pool->idle;
  while (*place && (*place)->size_class != size_class) place = &(*place)->next_cached;
  lk_block *block = *place;
  if (!block) return NULL;
  *place = block->next_cached;
  allocator->pooled -= size_of(size_class);
  return block;
}

static lk_status obtain(lk_device *device, size_t bytes, lk_block **out) {
  lk_allocator *allocator = device->allocator;
  lk_memory_stats *stats = &allocator->stats;
  int size_class = class_of(bytes);
  if (allocator->open_pool && (*out = take_from_pool(allocator, size_class))) return LK_OK;
  if (allocator->cached[size_class]) {
    *out = allocator->cached[size_class];
    allocator->cached[size_class] = (*out)->next_cached;
    stats->cached -= size_of(size_class);
    return LK_OK;
  }
  if (stats->live + stats->cached + allocator->pooled + bytes > allocator->limit) return LK_ERROR_MEMORY;
  /* Sizes that keep changing would otherwise grow the cache without bound. */
  if (stats->cached > LK_MAX(allocator->watermark, LEAST_CACHE)) lk_memory_empty_cache(device);

  LK_AUTO_FREE lk_block *block = NULL;
  LK_TRY(LK_NEW(block, 1));
  LK_TRY(device->table->allocate(device, size_of(size_class), &block->data));
  block->size_class = size_class;
  stats->allocations++;
  *out = block;
  block = NULL;
  return LK_OK;
}

static lk_status exhausted(const lk_device *device, size_t bytes) {
  const lk_allocator *allocator = device->allocator;
  lk_error_set(
      "out of memory on %s: requested %zu bytes (%.1f MiB), with %zu bytes live and %zu bytes cached",
      device->name, bytes, (double)bytes / (1 << 20), allocator->stats.live, allocator->stats.cached);
  if (allocator->pooled > 0)
    lk_error_set("%s; captured functions keep %zu more", lk_error_message(), allocator->pooled);
  if (allocator->limit != SIZE_MAX)
    lk_error_set("%s; the limit is %zu bytes", lk_error_message(), allocator->limit);
  return LK_ERROR_MEMORY;
}

lk_status lk_block_acquire(lk_device *device, size_t bytes, lk_block **out) {
  lk_allocator *allocator = device->allocator;
  lk_memory_stats *stats = &allocator->stats;
  if (bytes > allocator->limit || bytes > SIZE_MAX / 4) return exhausted(device, bytes);
  if (stats->live + bytes > allocator->watermark) collect_for(allocator, bytes);

  lk_status status = obtain(device, bytes, out);
  if (status == LK_ERROR_MEMORY) {
    collect(true);
    lk_memory_empty_cache(device);
    status = obtain(device, bytes, out);
  }
  if (status != LK_OK) {
    allocator->watermark = allocator->recent_need = stats->live; /* forget a need that was never met */
    return status == LK_ERROR_MEMORY ? exhausted(device, bytes) : status;
  }
  (*out)->bytes = bytes;
  (*out)->pool = allocator->open_pool;
  if (allocator->open_pool) allocator->open_pool->lent++;
  expose(device, *out, bytes);
  stats->live += bytes;
  stats->peak = LK_MAX(stats->peak, stats->live);
  return LK_OK;
}

static void add_to_cache(lk_allocator *allocator, lk_block *block) {
  block->next_cached = allocator->cached[block->size_class];
  allocator->cached[block->size_class] = block;
  allocator->stats.cached += size_of(block->size_class);
}

/* Returns the pool that keeps a released block, if any. An older block joins the open one, whose graph may
 * use it. */
static lk_block_pool *keeper_of(const lk_allocator *allocator, const lk_block *block) {
  lk_block_pool *pool = block->pool;
  if (!pool) return allocator->open_pool;
  pool->lent--;
  if (!pool->is_dissolved) return pool;
  if (pool->lent == 0) free(pool);
  return allocator->open_pool;
}

void lk_block_release(lk_device *device, lk_block *block) {
  if (!block) return;
  lk_allocator *allocator = device->allocator;
  expose(device, block, 0);
  allocator->stats.live -= block->bytes;
  lk_block_pool *pool = keeper_of(allocator, block);
  if (!pool) {
    add_to_cache(allocator, block);
    return;
  }
  block->next_cached = pool->idle;
  pool->idle = block;
  allocator->pooled += size_of(block->size_class);
}

/* Pools */

lk_status lk_block_pool_new(lk_block_pool **out) { return LK_NEW(*out, 1); }

void lk_block_pool_open(lk_device *device, lk_block_pool *pool) { device->allocator->open_pool = pool; }

void lk_block_pool_close(lk_device *device) { device->allocator->open_pool = NULL; }

/* The collector may release blocks meanwhile, but none that the graph uses: the capture holds those. */
lk_status lk_block_acquire_unpooled(lk_device *device, size_t bytes, lk_block **out) {
  lk_block_pool *pool = device->allocator->open_pool;
  lk_block_pool_close(device);
  lk_status status = lk_block_acquire(device, bytes, out);
  lk_block_pool_open(device, pool);
  return status;
}

void lk_block_pool_dissolve(lk_device *device, lk_block_pool *pool) {
  if (!pool) return;
  for (lk_block *block; (block = pool->idle);) {
    pool->idle = block->next_cached;
    device->allocator->pooled -= size_of(block->size_class);
    add_to_cache(device->allocator, block);
  }
  pool->is_dissolved = true;
  if (pool->lent == 0) free(pool);
}
