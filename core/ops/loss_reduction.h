/* Every loss ends by reducing its items with these functions. */
#pragma once

#include "ops/loss.h"

lk_status lk_loss_reduction_parse(const char *name, lk_loss_reduction *out);
lk_status lk_loss_reduce(lk_tensor *losses, lk_loss_reduction reduction, lk_tensor **out);
