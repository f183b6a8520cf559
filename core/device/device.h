/* Devices and their memory. A device is opened on first use and lives as long as the process. */
#pragma once

#include "base/status.h"

#include <stdbool.h>
#include <stddef.h>

LK_BEGIN_C

typedef struct lk_device lk_device;

/* "cpu", "cpu:1", "cuda" or "cuda:1". Asking for a GPU loads its plug-in, or says why that failed. */
lk_status lk_device_get(const char *name, lk_device **out);
lk_device *lk_device_cpu(void);
const char *lk_device_name(const lk_device *device);
/* How many devices of a type ("cuda") there are. With none it fails, saying why. */
lk_status lk_device_count(const char *type, int *count);

/* Waits for the work queued on a device, or on every open one when `device` is NULL. */
lk_status lk_device_synchronize(lk_device *device);

typedef struct lk_memory_stats {
  size_t live;        /* bytes that tensors hold */
  size_t cached;      /* bytes kept for reuse */
  size_t peak;        /* the most that was ever live */
  size_t allocations; /* how often the cache had to ask the device */
} lk_memory_stats;

lk_memory_stats lk_memory_get_stats(const lk_device *device);
/* Caps live plus cached bytes. SIZE_MAX lifts the cap. */
void lk_memory_set_limit(lk_device *device, size_t bytes);
void lk_memory_empty_cache(lk_device *device);

/* An embedder with a garbage collector registers it here, since that collector cannot see tensor bytes.
 * It is called inside allocations, and must only release references. */
typedef void (*lk_collector)(void *data, bool full);
void lk_memory_set_collector(lk_collector collect, void *data);
/* The size of that collector's own heap. The smaller it is, the less a collection costs, and the sooner one
 * runs. */
void lk_memory_note_collector_heap(size_t bytes);

LK_END_C
