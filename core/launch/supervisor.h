/* What the launcher's files share. It runs one event loop, which never blocks on its output. */
#pragma once

#include "comm/survey.h"
#include "launch/console.h"
#include "launch/launch.h"
#include "launch/trace_file.h"
#include "launch/verdict.h"

#include <uv.h>

enum { LK_CONTROL_PIPE = LK_STREAM_COUNT, LK_PIPE_COUNT };
enum { LK_WATCHED_SIGNALS = 6 };

typedef struct lk_supervisor lk_supervisor;

typedef struct lk_process {
  lk_supervisor *job;
  int rank;
  bool running;
  int open_handles;
  uv_process_t handle;
  uv_pipe_t pipes[LK_PIPE_COUNT];
  lk_relay relays[LK_STREAM_COUNT];
  char *message; /* from the control socket, so far */
  size_t message_length, message_capacity;
} lk_process;

/* One run of the ranks. A restart makes another. */
typedef struct lk_attempt {
  lk_job_head *head;
  int memory_fd, running, failures;
  bool stopping;              /* the ranks have been told to end, so their ends are no news */
  bool saving;                /* unless they have been given time to save, and fail at that */
  bool held[LK_STREAM_COUNT]; /* that stream of the ranks is not being read */
  lk_outcome outcomes[LK_MAX_RANKS];
  lk_process processes[LK_MAX_RANKS];
  lk_survey survey;
} lk_attempt;

struct lk_supervisor {
  const lk_launch_options *options;
  int first_rank, process_count; /* the ranks that this launcher starts */
  int received_signal;
  double received_at;
  uv_loop_t loop;
  uv_timer_t deadline, status_poll, reader_poll, hosts_poll;
  uv_signal_t signals[LK_WATCHED_SIGNALS];
  struct {
    uv_process_t handle;
    bool running;
    int exit_status;
  } prompt;
  lk_console console;
  lk_trace_file trace;
  lk_attempt *attempt; /* NULL between two */
  char input[1 << 16];
};

/* process.c */

lk_status lk_process_start(lk_supervisor *job, lk_process *process, int rank);
/* For a process that is not running. The loop must then run until it has no `open_handles`. */
void lk_process_close(lk_process *process);
/* Sends an lk_order to every running rank. */
void lk_processes_order(lk_supervisor *job, char order);

/* ending.c */

void lk_supervisor_note_failure(lk_supervisor *job, int rank);
/* Takes in what the ranks have heard from other hosts. */
void lk_supervisor_note_other_hosts(lk_supervisor *job);
void lk_supervisor_watch_other_hosts(lk_supervisor *job);
void lk_supervisor_note_exit(lk_supervisor *job, int rank, int exit_code, int signal);
void lk_supervisor_note_signal(lk_supervisor *job, int signal);
void lk_supervisor_signal_ranks(lk_supervisor *job, int signal);
/* Ranks that were saving when they were suspended get their whole grace again. */
void lk_supervisor_renew_grace(lk_supervisor *job);

/* suspend.c */

/* Stops the ranks and the launcher, and returns once they have been continued. */
void lk_supervisor_suspend(lk_supervisor *job);

/* prompt.c */

/* Does nothing if there is one, or if this is not the first host. */
void lk_prompt_start(lk_supervisor *job);
/* Whether someone is looking at the ranks, so that a failure must not end them yet. */
bool lk_prompt_holds_job(lk_supervisor *job);
/* Whether a SIGINT is meant for the prompt. If so, it gets it. */
bool lk_prompt_takes_interrupt(lk_supervisor *job);
/* Once the ranks have ended. */
void lk_prompt_await(lk_supervisor *job);

/* status.c */

/* Asks the ranks where they are, and prints that once they have answered. */
void lk_supervisor_show_status(lk_supervisor *job);
