/* The launcher: starts the ranks of a job on this host, relays their output, and ends them together. */
#pragma once

#include "base/status.h"

#include <stdbool.h>
#include <stdint.h>

LK_BEGIN_C

typedef struct lk_launch_options {
  const char *const *command; /* the program of each rank, and its arguments, ending in NULL */
  int ranks;
  int gpus;       /* 0 for the CPU. With fewer than there are ranks, they are shared, which is fit only for
                     debugging */
  double timeout; /* for a collective, in seconds */
  int64_t check_replicas;
} lk_launch_options;

/* Runs a job to its end, and prints the cause if it fails. `exit_status` is 0 when every rank succeeded, 128
 * + n after signal n, and otherwise 1. */
lk_status lk_launch(const lk_launch_options *options, int *exit_status);

LK_END_C
