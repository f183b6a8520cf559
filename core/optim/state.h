/* The inside of an optimizer. */
#pragma once

#include "optim/optimizer_kernel.h"

typedef struct member {
  lk_tensor *parameter;
  lk_optimizer_state state;
  lk_tensor *weights, *grad; /* during a step: the two as the kernel needs them, which may be copies */
} member;

struct lk_optimizer {
  long references;
  int64_t count;
  member *members;
  lk_update *updates;
  lk_step_mode mode;
  lk_optimizer_arguments settings; /* for a recorded step's next replay */
};

/* optimizer.c */

/* Counts a step of the member, and sets the numbers that depend on the count. */
void lk_optimizer_advance(member *entry, int moments, const lk_optimizer_arguments *settings,
                          lk_update *update);
bool lk_parameter_needs_master(const lk_tensor *parameter);
void lk_optimizer_count_step(const lk_tensor *parameter);

/* recorded.c. These need an active recording. */

/* Makes each replay count a step. */
lk_status lk_optimizer_record_count(lk_optimizer *optimizer);
/* Before any member is staged. It includes the count. */
lk_status lk_optimizer_record_step(lk_optimizer *optimizer, int moments);
/* For a kernel that will update the staged members from `first` on. Sets `arguments->recorded`. */
lk_status lk_optimizer_record_launch(lk_optimizer *optimizer, int64_t first, int moments,
                                     lk_optimizer_arguments *arguments);
