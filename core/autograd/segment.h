/* Activation checkpointing. A segment's nodes stay in the one graph, but give up the tensors that they saved
 * and the segment made. The first of them that backward reaches runs the segment again, to get them back. */
#pragma once

#include "autograd/graph.h"

LK_BEGIN_C

/* These two tell the running segments, if there are any, what happens in them. */
lk_status lk_segment_note_save(lk_node *node);
/* `recorded`: the write is part of the graph. */
lk_status lk_segment_note_write(const lk_tensor *target, bool recorded);

/* For a node that has a segment. Both leave it with none. */
lk_status lk_segment_restore(lk_node *node);
void lk_segment_leave(lk_node *node);

LK_END_C
