/* A captured step takes two things from outside: tensors that are older than the capture, and the gradients
 * of older leaves. A replay hook follows each. */
#pragma once

#include "autograd/graph.h"
#include "capture/capture.h"

LK_BEGIN_C

/* tensors.c */

lk_status lk_capture_watch_tensors(void);
/* Call this for each tensor that the step is given. The capture holds an older one, since the graph has its
 * address. This does nothing unless a step is being captured. */
lk_status lk_capture_note_tensor(lk_tensor *tensor);
/* Returns whether the step has been given an older tensor on this one's memory. */
bool lk_capture_has_used(const lk_tensor *tensor);

/* gradients.c */

lk_status lk_capture_watch_gradients(void);
/* This is a member of the observer. */
void lk_capture_add_gradient(lk_node *node, bool is_reset);
bool lk_capture_is_gradient(const lk_storage *storage);
/* Moves a gradient that a script holds out of the leaf's slot. Call it before a capture, because every
 * replay would otherwise repeat the move. */
lk_status lk_capture_evict_held_gradient(lk_node *node);

LK_END_C
