/* The inside of a recording. */
#pragma once

#include "base/generator.h"
#include "device/memory.h"
#include "device/recording.h"

#include <sys/queue.h>

typedef struct lk_part {
  const lk_part_type *type;
  void *state;
} lk_part;

/* Device memory that the host fills before a launch. */
typedef struct lk_page {
  lk_block *block;
  char *host; /* NULL once a page of constants has been sent */
  size_t size, used;
  bool varies;
} lk_page;

struct lk_recording {
  lk_device *device;
  uint64_t number;
  lk_graph *graph;
  lk_block_pool *pool;
  const char *spoiled_by; /* NULL while it can be replayed */
  bool is_lost;           /* its work was never launched */
  lk_generator random_start;
  lk_part *parts;
  size_t part_count, part_capacity;
  lk_page *pages;
  size_t page_count, page_capacity;
  const void **communicators;
  size_t communicator_count, communicator_capacity;
  LIST_ENTRY(lk_recording) in_list;
};

/* recording_values.c */

lk_status lk_pages_send(lk_recording *recording);
void lk_pages_free(lk_recording *recording);
