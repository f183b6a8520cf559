/* These functions bring tensors to the kernel "matmul". They check no argument, and record no node. */
#pragma once

#include "autograd/graph.h"

LK_BEGIN_C

/* A factor is a matrix or a batch of them, as one side of a product. */
typedef struct lk_factor {
  lk_tensor *tensor;
  bool transposed;
} lk_factor;

/* The bias may be NULL. The result has the factors' dtype or, if the device has no kernel for that, a wider
 * one. */
lk_status lk_multiply(lk_factor a, lk_factor b, lk_tensor *bias, lk_tensor **out);

/* Sets the gradient of a node's input, if it is wanted, to the product of a and b. Unless the engine has to
 * sum it over a broadcast batch, it is written where it will stay. */
lk_status lk_multiply_for_input(lk_node *node, int input, lk_factor a, lk_factor b, lk_tensor **into);

LK_END_C
