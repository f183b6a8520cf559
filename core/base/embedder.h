/* The embedder is the program that runs a script on this runtime, such as the Lua binding. The script's
 * thread is the one that calls into the runtime. This struct holds every callback by which the runtime calls
 * the embedder on its own initiative. Any of them may be NULL.
 *
 * These rules follow for all code in core/:
 *
 * - Any allocation of tensor memory may run finalizers, on the script's thread. They may release any tensor,
 *   node, optimizer, reducer or capture. So hold a reference to whatever you still need after an allocation,
 *   and read borrowed state again. Finalizers start no op and no collective. base/heap.h never runs them.
 * - Any wait for other ranks or for a GPU is a safepoint (job/safepoint.h), and may run any script code on
 *   the script's thread. So hold no lock across a wait, and expect the runtime to be entered again. On a GPU,
 *   a copy to or from the host may wait, and so may an allocation, which can empty the cache.
 * - Otherwise script code runs only through a function that the caller passed in, such as a gradient hook, a
 *   custom function's backward, a checkpointed segment or a replay hook. That too is on the script's thread.
 * - No other thread runs finalizers or script code. */
#pragma once

#include "base/status.h"
#include "base/text.h"

#include <stdbool.h>
#include <stdint.h>

LK_BEGIN_C

/* A call site identifies one call in the script's source. */
typedef struct lk_call_site {
  char text[96]; /* This is like "train.lua:12", or is empty. */
  uint64_t id;   /* This is the same each time that a call runs, and differs for two calls on one line. */
} lk_call_site;

typedef struct lk_embedder {
  /* These four run on the script's thread. */

  /* Collects garbage, because the embedder's collector cannot see how much memory tensors hold. It may only
   * release references. Unless `full` is set, it may look at young objects alone. */
  void (*collect)(bool full);
  /* Serves a requested safepoint. Return an error to abort a device wait. A wait for other ranks ends early
   * only by lk_progress_cancel. */
  lk_status (*safepoint)(void);
  /* These two say where the script is, for a collective and for a sum or a mean. They must run no script
   * code and no finalizer. Without the second, all sums and means count as one call site. */
  void (*locate_line)(char *text, size_t size);
  void (*locate_call)(lk_call_site *site);

  /* These two run on other threads, while the script is running. They must not call into the runtime. */

  /* Says where the script is, for a report. It runs on lk-control, and must return within a second. */
  void (*find_script)(lk_text *place);
  /* Brings a script that is not waiting to a safepoint. It runs on lk-shell. */
  void (*interrupt)(void);
} lk_embedder;

/* Call these two on the script's thread. The setter copies the struct. When it returns, no other thread is
 * still running one of the previous callbacks. */
const lk_embedder *lk_embedder_get(void);
void lk_embedder_set(const lk_embedder *embedder);

/* Other threads reach their callbacks through these. */
void lk_embedder_find_script(lk_text *place);
void lk_embedder_interrupt(void);

LK_END_C
