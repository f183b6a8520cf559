#include "launch/launch.h"

#include "base/heap.h"
#include "base/threads.h"
#include "comm/control.h"
#include "comm/job.h"
#include "launch/relay.h"
#include "launch/verdict.h"

#include <stdio.h>
#include <string.h>
#include <sys/ioctl.h>
#include <sys/resource.h>
#include <unistd.h>
#include <uv.h>

/* After a failure, the others may reach their own error or their last print. After a signal, they may tidy
 * up. */
enum { FAILURE_GRACE_MS = 700, SIGNAL_GRACE_MS = 1500 };
enum { OUT, ERR, CONTROL, PIPE_COUNT };

static const int forwarded_signals[] = {SIGINT, SIGTERM, SIGHUP, SIGQUIT};

typedef struct supervisor supervisor;

typedef struct rank_process {
  supervisor *owner;
  int rank;
  bool running;
  uv_process_t process;
  uv_pipe_t pipes[PIPE_COUNT];
  lk_relay relays[CONTROL];
  char *report;
  size_t report_length, report_capacity;
} rank_process;

struct supervisor {
  uv_loop_t loop;
  uv_timer_t deadline;
  uv_signal_t signals[LK_LENGTH(forwarded_signals)];
  lk_job_head *head;
  int memory_fd, size, running, failures;
  int received_signal;
  bool stopping; /* the ranks have been told to end, so their ends are no news */
  lk_screen screens[2];
  rank_process ranks[LK_MAX_RANKS];
  lk_outcome outcomes[LK_MAX_RANKS];
  char input[1 << 16];
};

/* Ending */

static void signal_ranks(supervisor *job, int number) {
  job->stopping = true;
  for (int rank = 0; rank < job->size; rank++) {
    if (job->ranks[rank].running) kill(-job->ranks[rank].process.pid, number);
  }
}

static void on_kill_deadline(uv_timer_t *timer) { signal_ranks(timer->data, SIGKILL); }

static void ask_to_stop(supervisor *job, int number) {
  signal_ranks(job, number);
  uv_timer_start(&job->deadline, on_kill_deadline, SIGNAL_GRACE_MS, 0);
}

static void on_failure_deadline(uv_timer_t *timer) { ask_to_stop(timer->data, SIGTERM); }

static void on_signal(uv_signal_t *handle, int number) {
  supervisor *job = handle->data;
  if (job->received_signal) {
    signal_ranks(job, SIGKILL);
    return;
  }
  job->received_signal = number;
  ask_to_stop(job, number);
}

static void record_failure(supervisor *job, int rank) {
  lk_outcome *outcome = &job->outcomes[rank];
  if (outcome->failed_as || outcome->stopped) return;
  outcome->stopped = job->stopping;
  if (!outcome->stopped) outcome->failed_as = ++job->failures;
  outcome->blames = atomic_load(&job->head->ranks[rank].blames) - 1;
  lk_job_mark(job->head, rank, LK_RANK_FAILED);
  if (outcome->failed_as == 1) uv_timer_start(&job->deadline, on_failure_deadline, FAILURE_GRACE_MS, 0);
}

/* Reading */

static void receive_report(rank_process *process, const char *bytes, size_t count) {
  lk_outcome *outcome = &process->owner->outcomes[process->rank];
  size_t total = process->report_length + count;
  if (outcome->report || total > LK_MAX_REPORT_BYTES ||
      LK_RESERVE(process->report, process->report_capacity, total) != LK_OK)
    return;
  memcpy(process->report + process->report_length, bytes, count);
  process->report_length = total;
  if (!memchr(bytes, '\0', count)) return;
  outcome->report = process->report;
  record_failure(process->owner, process->rank);
}

static void receive(rank_process *process, int pipe, size_t count) {
  if (pipe == CONTROL)
    receive_report(process, process->owner->input, count);
  else
    lk_relay_write(&process->relays[pipe], process->owner->input, count);
}

static void lend_buffer(uv_handle_t *handle, size_t suggested, uv_buf_t *buffer) {
  (void)suggested;
  supervisor *job = ((rank_process *)handle->data)->owner;
  *buffer = uv_buf_init(job->input, sizeof job->input);
}

static void on_read(uv_stream_t *stream, ssize_t count, const uv_buf_t *buffer) {
  (void)buffer;
  rank_process *process = stream->data;
  if (count > 0) receive(process, (int)((uv_pipe_t *)stream - process->pipes), (size_t)count);
  if (count < 0) uv_read_stop(stream);
}

/* All that the rank wrote is in its pipes by now. Waiting for their end could mean waiting for a stray
 * daemon. */
static void drain(rank_process *process, int pipe) {
  uv_os_fd_t fd;
  int left = 0;
  if (uv_fileno((uv_handle_t *)&process->pipes[pipe], &fd) != 0 || ioctl(fd, FIONREAD, &left) != 0) return;
  for (ssize_t count; left > 0 && (count = read(fd, process->owner->input, sizeof process->owner->input)) > 0;
       left -= (int)count) {
    receive(process, pipe, (size_t)count);
  }
  uv_read_stop((uv_stream_t *)&process->pipes[pipe]);
}

static void on_exit_of_rank(uv_process_t *handle, int64_t exit_code, int number) {
  rank_process *process = handle->data;
  supervisor *job = process->owner;
  process->running = false;
  kill(-handle->pid, SIGKILL); /* whatever it left in its process group */
  for (int pipe = 0; pipe < PIPE_COUNT; pipe++) drain(process, pipe);
  for (int pipe = OUT; pipe <= ERR; pipe++) lk_relay_close(&process->relays[pipe]);

  lk_outcome *outcome = &job->outcomes[process->rank];
  outcome->exit_code = (int)exit_code;
  outcome->signal = number;
  if (exit_code != 0 || number != 0)
    record_failure(job, process->rank);
  else if (!outcome->report)
    lk_job_mark(job->head, process->rank, LK_RANK_FINISHED);
  if (--job->running == 0) uv_stop(&job->loop);
}

/* Starting */

static int start_pipe(rank_process *process, int pipe, int *child_end) {
  uv_os_fd_t ends[2];
  int error = pipe == CONTROL ? uv_socketpair(SOCK_STREAM, 0, ends, 0, 0) : uv_pipe(ends, 0, 0);
  if (error) return error;
  *child_end = ends[1];
  uv_pipe_t *handle = &process->pipes[pipe];
  uv_pipe_init(&process->owner->loop, handle, 0);
  handle->data = process;
  error = uv_pipe_open(handle, ends[0]);
  return error ? error : uv_read_start((uv_stream_t *)handle, lend_buffer, on_read);
}

/* NCCL refuses two ranks on one GPU unless it believes that they are on different hosts, joined
 * by sockets. */
static void disguise_as_own_host(int rank) {
  static const char *const settings[][2] = {{"NCCL_SOCKET_IFNAME", "lo"}, {"NCCL_NET", "Socket"},
                                            {"NCCL_IB_DISABLE", "1"},     {"NCCL_P2P_DISABLE", "1"},
                                            {"NCCL_SHM_DISABLE", "1"},    {"NCCL_MNNVL_ENABLE", "0"},
                                            {"NCCL_RAS_ENABLE", "0"}};
  for (int i = 0; i < LK_LENGTH(settings); i++) setenv(settings[i][0], settings[i][1], 1);
  char host[32];
  snprintf(host, sizeof host, "lockstep-rank-%d", rank);
  setenv("NCCL_HOSTID", host, 1);
}

static lk_status spawn(supervisor *job, int rank, const char *const *command) {
  rank_process *process = &job->ranks[rank];
  *process = (rank_process){.owner = job, .rank = rank};
  for (int pipe = OUT; pipe <= ERR; pipe++) {
    bool shares_screen = job->screens[OUT].is_terminal && job->screens[ERR].is_terminal;
    process->relays[pipe] =
        (lk_relay){.fd = STDOUT_FILENO + pipe, .screen = &job->screens[shares_screen ? OUT : pipe]};
    if (job->size > 1)
      snprintf(process->relays[pipe].prefix, sizeof process->relays[pipe].prefix, "[%d] ", rank);
  }
  int ends[PIPE_COUNT] = {-1, -1, -1}, error = 0;
  for (int pipe = 0; pipe < PIPE_COUNT && !error; pipe++) error = start_pipe(process, pipe, &ends[pipe]);

  uv_stdio_container_t files[] = {
      [STDIN_FILENO] = {rank == 0 ? UV_INHERIT_FD : UV_IGNORE, .data.fd = STDIN_FILENO},
      [STDOUT_FILENO] = {UV_INHERIT_FD, .data.fd = ends[OUT]},
      [STDERR_FILENO] = {UV_INHERIT_FD, .data.fd = ends[ERR]},
      [LK_JOB_MEMORY_FD] = {UV_INHERIT_FD, .data.fd = job->memory_fd},
      [LK_JOB_CONTROL_FD] = {UV_INHERIT_FD, .data.fd = ends[CONTROL]},
  };
  uv_process_options_t options = {.exit_cb = on_exit_of_rank,
                                  .file = command[0],
                                  .args = (char **)command,
                                  .flags = UV_PROCESS_DETACHED, /* a process group of its own */
                                  .stdio_count = LK_LENGTH(files),
                                  .stdio = files};
  char number[16];
  snprintf(number, sizeof number, "%d", rank);
  setenv(LK_JOB_VARIABLE, number, 1);
  if (job->head->settings.gpus > 0 && job->head->settings.gpus < job->size) disguise_as_own_host(rank);
  if (!error) error = uv_spawn(&job->loop, &process->process, &options);
  unsetenv(LK_JOB_VARIABLE);
  for (int pipe = 0; pipe < PIPE_COUNT; pipe++) {
    if (ends[pipe] >= 0) close(ends[pipe]);
  }
  if (error)
    return LK_FAIL(LK_ERROR_IO, "cannot start rank %d (%s): %s", rank, command[0], uv_strerror(error));
  process->process.data = process;
  process->running = true;
  job->running++;
  return LK_OK;
}

/* Ranks share the cores. Given enough, each leaves one for its communication thread. */
static int threads_for_each(int ranks) {
  if (getenv("OMP_NUM_THREADS")) return 0;
  int share = LK_MAX(lk_core_count() / ranks, 1);
  return ranks > 1 && share >= 4 ? share - 1 : share;
}

static int terminal_columns(int ranks) {
  int prefix = ranks > 1 ? snprintf(NULL, 0, "[%d] ", ranks - 1) : 0;
  return LK_MAX(lk_job_terminal_columns() - prefix, 0);
}

static void raise_file_limit(void) {
  struct rlimit files;
  if (getrlimit(RLIMIT_NOFILE, &files) != 0) return;
  files.rlim_cur = LK_MAX(files.rlim_cur, LK_MIN(files.rlim_max, (rlim_t)8 * LK_MAX_RANKS));
  setrlimit(RLIMIT_NOFILE, &files);
}

static lk_status supervise(supervisor *job, const char *const *command) {
  uv_timer_init(&job->loop, &job->deadline);
  job->deadline.data = job;
  for (int i = 0; i < LK_LENGTH(forwarded_signals); i++) {
    uv_signal_init(&job->loop, &job->signals[i]);
    job->signals[i].data = job;
    struct sigaction inherited;
    sigaction(forwarded_signals[i], NULL, &inherited);
    bool under_nohup = forwarded_signals[i] == SIGHUP && inherited.sa_handler == SIG_IGN;
    if (!under_nohup) uv_signal_start(&job->signals[i], on_signal, forwarded_signals[i]);
  }
  for (int pipe = OUT; pipe <= ERR; pipe++) job->screens[pipe].is_terminal = isatty(STDOUT_FILENO + pipe);
  raise_file_limit();

  lk_status status = LK_OK;
  for (int rank = 0; rank < job->size && status == LK_OK; rank++) status = spawn(job, rank, command);
  if (status != LK_OK) signal_ranks(job, SIGKILL);
  if (job->running > 0) uv_run(&job->loop, UV_RUN_DEFAULT);
  return status;
}

static void announce_failure(const supervisor *job) {
  size_t capacity = 1024;
  for (int rank = 0; rank < job->size; rank++) capacity += job->ranks[rank].report_length + 256;
  LK_AUTO_FREE char *buffer = NULL;
  if (LK_NEW(buffer, capacity) != LK_OK) return;
  lk_text text = lk_text_over(buffer, capacity);
  if (job->screens[OUT].has_transient) lk_write_fully(STDOUT_FILENO, "\n", 1);
  if (job->failures > 0)
    lk_verdict_write(job->outcomes, job->size, &text);
  else
    lk_text_add(&text, "lockstep: stopped by SIG%s\n", sigabbrev_np(job->received_signal));
  lk_write_fully(STDERR_FILENO, buffer, text.length);
}

static void close_handle(uv_handle_t *handle, void *unused) {
  (void)unused;
  if (!uv_is_closing(handle)) uv_close(handle, NULL);
}

lk_status lk_launch(const lk_launch_options *options, int *exit_status) {
  LK_REQUIRE(options->ranks >= 1 && options->ranks <= LK_MAX_RANKS,
             "the number of ranks must be from 1 to %d, got %d", LK_MAX_RANKS, options->ranks);
  LK_AUTO_FREE supervisor *job = NULL;
  LK_TRY(LK_NEW(job, 1));
  job->size = options->ranks;
  lk_job_settings settings = {
      job->size,        threads_for_each(job->size), terminal_columns(job->size), options->gpus,
      options->timeout, {options->check_replicas}};
  LK_TRY(lk_job_create(&settings, &job->memory_fd, &job->head));
  int error = uv_loop_init(&job->loop);
  lk_status status = error ? LK_FAIL(LK_ERROR_IO, "cannot start the launcher: %s", uv_strerror(error))
                           : supervise(job, options->command);
  if (status == LK_OK && (job->failures > 0 || job->received_signal)) announce_failure(job);
  *exit_status = job->received_signal ? 128 + job->received_signal : job->failures > 0;

  if (!error) {
    uv_walk(&job->loop, close_handle, NULL);
    while (uv_loop_close(&job->loop) != 0) uv_run(&job->loop, UV_RUN_NOWAIT);
  }
  for (int rank = 0; rank < job->size; rank++) free(job->ranks[rank].report);
  lk_job_destroy(job->memory_fd, job->head);
  return status;
}
