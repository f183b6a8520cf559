/* These functions make in-place changes, and update the history of the tensors that share the changed
 * storage. */
#pragma once

#include "autograd/graph.h"

LK_BEGIN_C

/* Checks that `target` may be overwritten with values computed from `sources`, and says whether that change
 * is part of the graph. If it is not, the caller writes and then raises the storage's version. */
lk_status lk_in_place_check(lk_tensor *target, lk_tensor *const *sources, int count, bool *recorded);

/* Assigns `source` to `target`, with broadcasting and conversion. The write joins the graph where needed. */
lk_status lk_in_place_assign(lk_tensor *target, lk_operand source);

/* Returns whether a write to `target` can join a graph that the target is already in. It cannot for a leaf.
 */
bool lk_in_place_is_recordable(const lk_tensor *target);
/* Records a write that the caller makes, after lk_in_place_check. The first output of a new node stands for
 * the values that are written. */
lk_status lk_in_place_record(lk_tensor *target, lk_node *node);

/* Gives a tensor of the same value, to be given a history of its own. It is an alias, unless a write to it
 * would then change a parameter unnoticed. */
lk_status lk_in_place_stand_in(lk_tensor *value, lk_tensor **out);

/* Records a change that has no derivative. A later backward through `target` fails, naming `op`. */
void lk_in_place_opaque(lk_tensor *target, const char *op);

LK_END_C
