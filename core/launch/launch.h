/* The launcher starts the ranks of a job on this host, relays their output, and ends them together.
 *
 * Terms
 *   attempt  One run of all the ranks. A restart begins another, with new job memory.
 *   outcome  How one rank ended, and whom it blames (watchdog/cause.h).
 *   grace    The time that the ranks get to exit before the launcher sends the next signal.
 *   prompt   A child process that reads typed lines, and talks to the ranks by itself (shell/port.h).
 *
 * Invariants
 *   - One event loop does everything except write output, so a slow reader never delays a signal.
 *   - Each rank leads its own process group, which is killed when the rank exits.
 *   - When one rank fails, all are ended, unless a prompt is holding the job.
 *   - The launcher never takes part in a collective. It only reads and marks the ranks' status. */
#pragma once

#include "job/settings.h"

LK_BEGIN_C

typedef struct lk_launch_options {
  const char *const *command; /* This is each rank's program and its arguments, ending in NULL. */
  int ranks;                  /* This counts the ranks of all hosts. */
  lk_host_settings hosts;
  /* With 0, ranks use the CPU. With fewer GPUs than ranks they share, which is fit only for debugging. */
  int gpus;
  double timeout;                    /* A collective may wait this many seconds. */
  const char *const *prompt_command; /* This runs when a rank stops for a prompt. It may be NULL. */
  bool is_shell; /* In a shell, the prompt runs from the start, has the input, and gives the exit status. */
  int max_restarts;
  const char *log_dir, *trace_path; /* Either may be NULL. */
  lk_diagnosis_settings diagnosis;  /* Its faults are injected in the first attempt only. */
} lk_launch_options;

/* Keeps SIGUSR1 from ending a launcher that has yet to start its job. */
void lk_launch_prepare(void);
/* Runs a job to its end, and prints the cause if it fails. `exit_status` is 0 when every rank succeeded and
 * no output was lost, 128 + n after signal n, and otherwise 1. */
lk_status lk_launch(const lk_launch_options *options, int *exit_status);

LK_END_C
