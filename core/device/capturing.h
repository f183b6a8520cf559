/* This is all that the layers below capture/ know of graph capture, which capture/capture.h explains. They
 * can ask whether a step is being captured, refuse what no replay could repeat, and report a few events. */
#pragma once

#include "base/status.h"

#include <stdbool.h>
#include <stdint.h>

LK_BEGIN_C

struct lk_node;
struct lk_optimizer;
struct lk_optimizer_arguments;
struct lk_storage;

/* capture/step.c fills this in. Every member but the last is called only while a step is being captured. */
typedef struct lk_capture_observer {
  lk_status (*interrupt)(const char *reason);
  void (*gradient_used)(struct lk_node *node, bool is_reset);
  lk_status (*rounded_used)(struct lk_storage *weights, struct lk_storage *copy);
  /* capture/optimizers.h describes these three. */
  lk_status (*optimizer_step)(struct lk_optimizer *optimizer, int moments);
  lk_status (*optimizer_launch)(struct lk_optimizer *optimizer, int64_t first, int moments,
                                struct lk_optimizer_arguments *arguments);
  lk_status (*optimizer_count)(struct lk_optimizer *optimizer);
  void (*communicator_closing)(const void *communicator);
} lk_capture_observer;

/* Only capture/ writes this. */
typedef struct lk_capturing_state {
  uint64_t number;
  bool is_launching;
  const lk_capture_observer *observer; /* This is NULL until the first capture. */
} lk_capturing_state;

extern lk_capturing_state lk_capturing;

static inline bool lk_is_capturing(void) { return lk_capturing.number != 0; }
/* Returns a number that tells the active capture from all others, or 0 if there is none. */
static inline uint64_t lk_capture_number(void) { return lk_capturing.number; }
/* Returns whether a graph's launch is being prepared, which is when replay hooks run. */
static inline bool lk_capture_is_launching(void) { return lk_capturing.is_launching; }

/* Call this before a communicator is closed. It destroys the graphs that use the communicator. */
void lk_capture_release_communicator(const void *communicator);

/* The rest do nothing unless a step is being captured. */

/* Fails, because no replay could repeat what the caller is about to do. The message puts `deed` after "a
 * captured function cannot". */
lk_status lk_capture_refuse(const char *deed);
/* Launches the graph so far, and lets the step go on without one. This suits work that cannot be captured
 * but happens only now and then. */
lk_status lk_capture_interrupt(const char *reason);

/* Call this before the gradient that a node keeps is read or written. */
static inline void lk_capture_note_gradient(struct lk_node *node) {
  if (lk_is_capturing()) lk_capturing.observer->gradient_used(node, false);
}

/* Call this before the gradient that a node keeps is dropped. */
static inline void lk_capture_note_reset(struct lk_node *node) {
  if (lk_is_capturing()) lk_capturing.observer->gradient_used(node, true);
}

LK_END_C
