#include "launch/supervisor.h"

#include "base/heap.h"
#include "base/threads.h"
#include "net/socket.h"

#include <string.h>
#include <unistd.h>

#define RESTART_VARIABLE "LOCKSTEP_RESTART_COUNT"

static const int watched_signals[LK_WATCHED_SIGNALS] = {SIGINT, SIGTERM, SIGHUP, SIGQUIT, SIGUSR1, SIGTSTP};
static const char *const pod_variables[] = {"PET_NNODES", "PET_NPROC_PER_NODE", "PET_NODE_RANK",
                                            "PET_LOG_DIR"};
static const double reader_seconds_after_signal = 1.5;

/* Ranks share the cores. If there are enough, each rank leaves one for its communication thread. No rank is
 * pinned, because the kernel knows which cores other jobs use, and a launcher does not. */
static int threads_for_each(int ranks) {
  if (getenv("OMP_NUM_THREADS")) return 0;
  int share = LK_MAX(lk_core_count() / ranks, 1);
  return ranks > 1 && share >= 4 ? share - 1 : share;
}

static int terminal_columns(int ranks) {
  int prefix = ranks > 1 ? snprintf(NULL, 0, "[%d] ", ranks - 1) : 0;
  return LK_MAX(lk_job_terminal_columns() - prefix, 0);
}

static lk_job_settings settings_for(const lk_supervisor *job, int restarts) {
  const lk_launch_options *options = job->options;
  lk_job_settings settings = {.size = options->ranks,
                              .threads = threads_for_each(job->process_count),
                              .columns = terminal_columns(options->ranks),
                              .gpus = options->gpus,
                              .timeout = options->timeout,
                              .diagnosis = options->diagnosis,
                              .hosts = options->hosts};
  settings.diagnosis.traces = options->trace_path != NULL;
  if (restarts > 0) settings.diagnosis.fault_count = 0;
  return settings;
}

static void log_outcomes(lk_supervisor *job, char *buffer, size_t capacity) {
  for (int rank = job->first_rank; rank < job->first_rank + job->process_count; rank++) {
    lk_text text = lk_text_over(buffer, capacity);
    lk_cause_describe_own_end(&job->attempt->outcomes[rank], rank, &text);
    lk_console_log(&job->console, rank, buffer, text.length);
  }
}

static lk_status announce_failure(lk_supervisor *job) {
  const lk_outcome *outcomes = job->attempt->outcomes;
  size_t capacity = 4096;
  for (int rank = 0; rank < job->options->ranks; rank++)
    capacity +=
        256 + strlen(outcomes[rank].trail) + (outcomes[rank].report ? strlen(outcomes[rank].report) : 0);
  LK_AUTO_FREE char *buffer = NULL;
  LK_TRY(LK_NEW(buffer, capacity));
  log_outcomes(job, buffer, capacity);
  lk_text text = lk_text_over(buffer, capacity);
  lk_cause_report(outcomes, job->options->ranks, &text);
  lk_console_write(&job->console, buffer, text.length);
  return LK_OK;
}

static lk_status run_ranks(lk_supervisor *job) {
  lk_attempt *attempt = job->attempt;
  lk_status status = LK_OK;
  for (int i = 0; i < job->process_count && status == LK_OK; i++)
    status = lk_process_start(job, &attempt->processes[i], job->first_rank + i);
  if (status != LK_OK) lk_supervisor_signal_ranks(job, SIGKILL);
  if (job->process_count < job->options->ranks) lk_supervisor_watch_other_hosts(job);
  if (job->options->is_shell) lk_prompt_start(job);
  while (attempt->running > 0) uv_run(&job->loop, UV_RUN_ONCE);
  lk_prompt_await(job);
  lk_supervisor_note_other_hosts(job);

  uv_timer_stop(&job->hosts_poll);

  uv_timer_stop(&job->deadline);
  uv_timer_stop(&job->status_poll);
  uv_timer_stop(&job->reader_poll);
  for (int i = 0; i < job->process_count; i++) lk_process_close(&attempt->processes[i]);
  for (int i = 0; i < job->process_count; i++) {
    while (attempt->processes[i].open_handles > 0) uv_run(&job->loop, UV_RUN_NOWAIT);
  }
  lk_trace_file_cut_short(&job->trace);
  return status;
}

static lk_status run_attempt(lk_supervisor *job, int restarts, bool *failed) {
  LK_AUTO_FREE lk_attempt *attempt = NULL;
  LK_TRY(LK_NEW(attempt, 1));
  lk_job_settings settings = settings_for(job, restarts);
  LK_TRY(lk_job_create(&settings, &attempt->memory_fd, &attempt->head));
  char number[16];
  snprintf(number, sizeof number, "%d", restarts);
  setenv(RESTART_VARIABLE, number, 1);

  job->attempt = attempt;
  lk_status status = run_ranks(job);
  *failed = attempt->failures > 0;
  if (status == LK_OK && *failed) status = announce_failure(job);
  job->attempt = NULL;
  for (int rank = 0; rank < job->options->ranks; rank++) free(attempt->outcomes[rank].report);
  lk_job_destroy(attempt->memory_fd, attempt->head);
  return status;
}

static lk_status run_attempts(lk_supervisor *job, bool *failed) {
  for (int restarts = 0;; restarts++) {
    LK_TRY(run_attempt(job, restarts, failed));
    if (job->received_signal && !*failed)
      lk_console_say(&job->console, "stopped by SIG%s", sigabbrev_np(job->received_signal));
    if (!*failed || job->received_signal || restarts == job->options->max_restarts) return LK_OK;
    lk_console_say(&job->console, "restarting every rank (restart %d of %d)", restarts + 1,
                   job->options->max_restarts);
  }
}

/* However slow the reader is, it gets everything, unless the user has asked the launcher to stop. */
static void await_readers(lk_supervisor *job) {
  for (double deadline = 0; !lk_console_flush(&job->console, 0.05); uv_run(&job->loop, UV_RUN_NOWAIT)) {
    if (job->received_signal && deadline == 0) deadline = lk_clock_now() + reader_seconds_after_signal;
    if (deadline > 0 && lk_clock_now() > deadline) return;
  }
}

static lk_status supervise(lk_supervisor *job, bool *failed) {
  const lk_launch_options *options = job->options;
  lk_status status = lk_console_open(&job->console, options->log_dir, job->first_rank, job->process_count);
  if (status == LK_OK)
    status = lk_trace_file_open(&job->trace, options->trace_path, job->first_rank, job->process_count);
  if (status == LK_OK) status = run_attempts(job, failed);
  if (lk_trace_file_close(&job->trace) != LK_OK && status == LK_OK) status = LK_ERROR_IO;
  await_readers(job);
  lk_console_report_loss(&job->console);
  await_readers(job);
  *failed = *failed || job->console.has_lost_output;
  lk_console_close(&job->console);
  return status;
}

static void on_signal(uv_signal_t *handle, int number) {
  if (number == SIGUSR1)
    lk_supervisor_show_status(handle->data);
  else if (number == SIGTSTP)
    lk_supervisor_suspend(handle->data);
  else if (number != SIGINT || !lk_prompt_takes_interrupt(handle->data))
    lk_supervisor_note_signal(handle->data, number);
}

static void open_handles(lk_supervisor *job) {
  uv_timer_t *timers[] = {&job->deadline, &job->status_poll, &job->reader_poll, &job->hosts_poll};
  for (int i = 0; i < LK_LENGTH(timers); i++) {
    uv_timer_init(&job->loop, timers[i]);
    timers[i]->data = job;
  }
  for (int i = 0; i < LK_WATCHED_SIGNALS; i++) {
    uv_signal_init(&job->loop, &job->signals[i]);
    job->signals[i].data = job;
    struct sigaction inherited;
    sigaction(watched_signals[i], NULL, &inherited);
    /* These stay ignored if they were, as under nohup. */
    bool may_be_ignored = watched_signals[i] == SIGHUP || watched_signals[i] == SIGTSTP;
    if (!may_be_ignored || inherited.sa_handler != SIG_IGN)
      uv_signal_start(&job->signals[i], on_signal, watched_signals[i]);
  }
}

static void close_handle(uv_handle_t *handle, void *unused) {
  (void)unused;
  if (!uv_is_closing(handle)) uv_close(handle, NULL);
}

void lk_launch_prepare(void) { signal(SIGUSR1, SIG_IGN); }

lk_status lk_launch(const lk_launch_options *options, int *exit_status) {
  LK_REQUIRE(options->ranks >= 1 && options->ranks <= LK_MAX_RANKS,
             "the number of ranks must be from 1 to %d, got %d", LK_MAX_RANKS, options->ranks);
  const lk_host_settings *hosts = &options->hosts;
  LK_REQUIRE(hosts->first_rank >= 0 && hosts->local_size >= (hosts->first_rank > 0) &&
                 hosts->local_size <= options->ranks - hosts->first_rank,
             "this host's ranks are not among the job's %d", options->ranks);
  LK_AUTO_FREE lk_supervisor *job = NULL;
  LK_TRY(LK_NEW(job, 1));
  job->options = options;
  job->first_rank = hosts->first_rank;
  job->process_count = hosts->local_size ? hosts->local_size : options->ranks;
  int error = uv_loop_init(&job->loop);
  if (error) return LK_FAIL(LK_ERROR_IO, "cannot start the launcher: %s", uv_strerror(error));
  lk_allow_open_files(8 * LK_MAX_RANKS);
  open_handles(job);
  /* These describe this job, and not one that its script may start. */
  for (int i = 0; i < LK_LENGTH(pod_variables); i++) unsetenv(pod_variables[i]);
  bool failed = false;
  lk_status status = supervise(job, &failed);
  failed = failed || (options->is_shell && job->prompt.exit_status != 0);
  *exit_status = job->received_signal ? 128 + job->received_signal : failed;

  uv_walk(&job->loop, close_handle, NULL);
  lk_launch_prepare(); /* libuv has restored the default action of SIGUSR1. */
  while (uv_loop_close(&job->loop) != 0) uv_run(&job->loop, UV_RUN_NOWAIT);
  return status;
}
