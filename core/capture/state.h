/* The files of capture/ share the inside of a capture through this header. */
#pragma once

#include "base/generator.h"
#include "capture/capture.h"
#include "device/memory.h"

#include <sys/queue.h>

typedef struct lk_replay_hook {
  const lk_replay_hook_type *type;
  void *state;
} lk_replay_hook;

/* A page is device memory that the host fills before a launch. */
typedef struct lk_page {
  lk_block *block;
  char *host; /* NULL once a page of constants has been sent */
  size_t size, used;
  bool varies;
} lk_page;

struct lk_capture {
  lk_device *device;
  uint64_t number;
  lk_graph *graph;
  lk_block_pool *pool;
  const char *spoiled_by; /* NULL while it can be replayed */
  bool is_lost;           /* its work was never launched */
  lk_generator random_start;
  lk_replay_hook *hooks;
  size_t hook_count, hook_capacity;
  lk_page *pages;
  size_t page_count, page_capacity;
  const void **communicators;
  size_t communicator_count, communicator_capacity;
  LIST_ENTRY(lk_capture) in_list;
};

/* capture.c */

/* This is NULL unless a step is being captured. */
extern lk_capture *lk_active_capture;

/* Does the work of lk_capture_step, but adds no replay hooks of its own. */
lk_status lk_capture_run(lk_device *device, lk_status (*step)(void *data), void *data, lk_capture **out);
/* These two are members of the observer. The second ends the active capture too, because a communicator
 * cannot be closed while an unfinished graph uses it. */
lk_status lk_capture_end_early(const char *reason);
void lk_capture_destroy_graphs_using(const void *communicator);

/* values.c */

lk_status lk_pages_send(lk_capture *capture);
void lk_pages_free(lk_capture *capture);
