/* What a recorded step (device/recording.h) takes from outside: tensors that are older than it, and the
 * gradients of older leaves. The notes do nothing unless a step is being recorded. */
#pragma once

#include "autograd/graph.h"
#include "device/recording.h"

LK_BEGIN_C

/* The first thing in a recorded step. */
lk_status lk_recording_watch_tensors(void);

/* recorded_tensors.c */

/* For each tensor that the step is given. An older one is kept, since the graph has its address. */
lk_status lk_recording_note_tensor(lk_tensor *tensor);
/* Whether the step has been given an older tensor on this one's memory. */
bool lk_recording_has_used(const lk_tensor *tensor);

/* recorded_gradients.c */

lk_status lk_recording_watch_gradients(void);
void lk_recording_add_gradient(lk_node *node, bool is_reset);
bool lk_recording_is_gradient(const lk_storage *storage);

/* Before the gradient that a node keeps is read or written. */
static inline void lk_recording_note_gradient(lk_node *node) {
  if (lk_active_recording) lk_recording_add_gradient(node, false);
}

/* Before it is dropped. */
static inline void lk_recording_note_reset(lk_node *node) {
  if (lk_active_recording) lk_recording_add_gradient(node, true);
}

/* Before a step is recorded: moves a gradient that a script holds out of the leaf's slot, which every replay
 * would otherwise do again. */
lk_status lk_leaf_evict_held(lk_node *node);

LK_END_C
