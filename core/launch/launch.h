/* The launcher: starts the ranks of a job on this host, relays their output, and ends them together. */
#pragma once

#include "comm/settings.h"

LK_BEGIN_C

typedef struct lk_launch_options {
  const char *const *command; /* the program of each rank, and its arguments, ending in NULL */
  int ranks;                  /* of the whole job */
  lk_host_settings hosts;
  int gpus;       /* 0 for the CPU. Fewer than there are ranks are shared, which is fit only for debugging */
  double timeout; /* for a collective, in seconds */
  const char *const *prompt_command; /* what to run when a rank stops for a prompt, or NULL */
  bool is_shell; /* it runs from the start instead, has the input, and gives the exit status */
  int max_restarts;
  const char *log_dir, *trace_path; /* either may be NULL */
  lk_diagnosis_settings diagnosis;  /* its faults strike in the first attempt only */
} lk_launch_options;

/* Keeps SIGUSR1 from ending a launcher that has yet to start its job. */
void lk_launch_prepare(void);
/* Runs a job to its end, and prints the cause if it fails. `exit_status` is 0 when every rank succeeded and
 * no output was lost, 128 + n after signal n, and otherwise 1. */
lk_status lk_launch(const lk_launch_options *options, int *exit_status);

LK_END_C
