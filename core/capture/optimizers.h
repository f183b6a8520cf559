/* A captured step's optimizer kernels read their settings, and the numbers that depend on the step count,
 * from device memory. Each replay computes those on the host, as an ordinary step does. These functions need
 * an active capture. */
#pragma once

#include "optim/state.h"

/* Makes each replay count a step of the optimizer. */
lk_status lk_capture_optimizer_count(lk_optimizer *optimizer);
/* Call this before any parameter is staged. It includes lk_capture_optimizer_count. */
lk_status lk_capture_optimizer_step(lk_optimizer *optimizer, int moments);
/* Call this before a kernel updates the staged parameters from `first` on. It sets `arguments->captured`. */
lk_status lk_capture_optimizer_launch(lk_optimizer *optimizer, int64_t first, int moments,
                                      lk_optimizer_arguments *arguments);
