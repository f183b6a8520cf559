/* These scans need no kernel. Each takes one element-wise step for every doubling of the length, as Hillis
 * and Steele's does. */
#pragma once

#include "ops/elementwise.h"

LK_BEGIN_C

/* Combines each element with all those before it along `dim`, by an associative formula of two operands.
 * Given `keys`, it starts afresh wherever they change; equal keys must be neighbours. The result may be x
 * itself. */
lk_status lk_running(lk_formula formula, lk_tensor *x, int dim, lk_tensor *keys, lk_tensor **out);

LK_END_C
