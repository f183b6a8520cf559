/* Runs the job's prompt, a child that shares the launcher's terminal and talks to the ranks by itself. A
 * shell has one from the start. Any other job gets one whenever a rank stops for it. */
#include "launch/supervisor.h"

#include <unistd.h>

enum { LINGER_MS = 1500 };

static bool any_rank(lk_supervisor *job, bool wants_prompt) {
  lk_snapshot *snapshot = &job->attempt->snapshot;
  lk_snapshot_refresh(snapshot, job->attempt->head);
  for (int rank = 0; rank < snapshot->size; rank++) {
    const lk_shell_activity *activity = &snapshot->ranks[rank].shell;
    if (snapshot->states[rank] == LK_RANK_RUNNING && (wants_prompt ? activity->wants_prompt : activity->held))
      return true;
  }
  return false;
}

bool lk_prompt_holds_job(lk_supervisor *job) {
  return !job->received_signal && ((job->options->is_shell && job->prompt.running) || any_rank(job, false));
}

static void on_linger_deadline(uv_timer_t *timer) { lk_supervisor_signal_ranks(timer->data, SIGKILL); }

static void on_closed(uv_handle_t *handle) {
  lk_supervisor *job = handle->data;
  job->prompt.running = false;
  if (!job->attempt || job->attempt->running == 0 || job->attempt->stopping) return;
  if (job->options->is_shell) /* The timer kills a rank that cannot hear that the shell has ended. */
    uv_timer_start(&job->deadline, on_linger_deadline, LINGER_MS, 0);
  else if (job->prompt.exit_status == 0 && any_rank(job, true))
    /* Any other exit status means that the prompt found no input. */
    lk_prompt_start(job);
}

/* A shell's ranks leave as soon as their prompt has gone, and their exits may be heard of before its own. */
static void note_killing(lk_supervisor *job, int signal) {
  if (job->received_signal || !job->attempt || job->prompt.was_dismissed || signal == SIGPIPE) return;
  if (!job->options->is_shell && job->attempt->running == 0) return;
  if (!job->options->is_shell && signal != SIGINT)
    lk_console_say(&job->console, "the prompt was killed. To open another: lockstep attach %d",
                   (int)getpid());
  else if (signal != SIGINT)
    lk_console_say(&job->console, "the prompt was killed by signal %d", signal);
  else if (job->options->is_shell)
    /* The prompt had not yet begun to catch Ctrl-C, so the signal is meant for the job. */
    lk_supervisor_note_signal(job, SIGINT);
}

static void on_exit_of_prompt(uv_process_t *handle, int64_t exit_code, int signal) {
  lk_supervisor *job = handle->data;
  if (signal) note_killing(job, signal);
  job->prompt.exit_status = signal ? 1 : (int)exit_code;
  uv_close((uv_handle_t *)handle, on_closed);
}

void lk_prompt_start(lk_supervisor *job) {
  const lk_launch_options *options = job->options;
  if (job->prompt.running || job->first_rank != 0 || !options->prompt_command || job->attempt->stopping)
    return;
  lk_console_flush(&job->console, 0.2); /* What the ranks have printed must come before the prompt. */
  uv_stdio_container_t files[3];
  for (int fd = 0; fd < LK_LENGTH(files); fd++)
    files[fd] = (uv_stdio_container_t){UV_INHERIT_FD, .data.fd = fd};
  uv_process_options_t spawn = {.exit_cb = on_exit_of_prompt,
                                .file = options->prompt_command[0],
                                .args = (char **)options->prompt_command,
                                .stdio_count = LK_LENGTH(files),
                                .stdio = files};
  int error = uv_spawn(&job->loop, &job->prompt.handle, &spawn);
  job->prompt.handle.data = job;
  job->prompt.running = true;
  job->prompt.was_dismissed = false;
  if (!error) return;
  lk_console_say(&job->console, "cannot start the prompt: %s", uv_strerror(error));
  on_exit_of_prompt(&job->prompt.handle, 1, 0);
}

/* A prompt that only waits for piped input is not in use. */
bool lk_prompt_takes_interrupt(lk_supervisor *job) {
  if (!job->prompt.running || !(job->options->is_shell || (job->attempt && !any_rank(job, true))))
    return false;
  if (uv_is_active((uv_handle_t *)&job->prompt.handle)) uv_process_kill(&job->prompt.handle, SIGINT);
  return true;
}

static void on_close_deadline(uv_timer_t *timer) {
  lk_supervisor *job = timer->data;
  if (!job->prompt.running || !uv_is_active((uv_handle_t *)&job->prompt.handle)) return;
  job->prompt.was_dismissed = true;
  uv_process_kill(&job->prompt.handle, SIGTERM);
}

/* A prompt leaves by itself once its ranks have gone, unless it never reached them. */
void lk_prompt_await(lk_supervisor *job) {
  bool may_have_more_to_say = job->options->is_shell && !job->received_signal;
  uv_timer_start(&job->deadline, on_close_deadline, may_have_more_to_say ? LINGER_MS : 100, 0);
  while (job->prompt.running) uv_run(&job->loop, UV_RUN_ONCE);
  uv_timer_stop(&job->deadline);
}
