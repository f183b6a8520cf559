/* Rounding is autocast's conversion of an argument to bfloat16. No script sees its result or its node. */
#pragma once

#include "autograd/graph.h"

LK_BEGIN_C

/* This is like lk_to, but it gives a parameter's rounded copy (tensor/rounded.h) where it can. The result
 * must not be written. */
lk_status lk_round_for_autocast(lk_tensor *x, lk_tensor **out);

/* If an edge leads to the rounding of a float32 tensor, this makes it lead to that tensor. The gradient is
 * then not rounded on its way there. */
void lk_bypass_rounding(lk_edge *edge);

LK_END_C
