/* Starts one rank's process, and reads its pipes. */
#include "launch/supervisor.h"

#include "base/heap.h"
#include "job/messages.h"

#include <string.h>
#include <sys/ioctl.h>
#include <sys/socket.h>
#include <unistd.h>

enum { READER_POLL_MS = 10 };

void lk_processes_order(lk_supervisor *job, char order) {
  for (int i = 0; i < job->process_count; i++) {
    lk_process *process = &job->attempt->processes[i];
    uv_os_fd_t fd;
    if (process->running && uv_fileno((uv_handle_t *)&process->pipes[LK_CONTROL_PIPE], &fd) == 0)
      send(fd, &order, 1, MSG_NOSIGNAL | MSG_DONTWAIT);
  }
}

/* Reading */

static void handle_message(lk_process *process, lk_message_kind kind, const char *text) {
  lk_supervisor *job = process->job;
  if (kind == LK_MESSAGE_NOTICE) lk_console_say(&job->console, "%s", text);
  if (kind == LK_MESSAGE_STOP && !job->options->is_shell) lk_prompt_start(job);
  if (kind != LK_MESSAGE_FAILURE) return;
  lk_outcome *outcome = &job->attempt->outcomes[process->rank];
  free(outcome->report);
  outcome->report = strdup(text);
  lk_supervisor_note_failure(job, process->rank);
}

static void receive_messages(lk_process *process, const char *bytes, size_t count) {
  for (size_t i = 0; i < count; i++) {
    size_t length = process->message_length;
    if (bytes[i] == '\0') {
      if (length > 0) handle_message(process, (lk_message_kind)process->message[0], process->message + 1);
      process->message_length = 0;
    } else if (length < LK_MAX_REPORT_BYTES &&
               LK_RESERVE(process->message, process->message_capacity, length + 2) == LK_OK) {
      process->message[length] = bytes[i];
      process->message[++process->message_length] = '\0';
    }
  }
}

static void receive(lk_process *process, int pipe, size_t count) {
  lk_supervisor *job = process->job;
  if (pipe == LK_CONTROL_PIPE) {
    receive_messages(process, job->input, count);
  } else {
    lk_console_log(&job->console, process->rank, job->input, count);
    lk_relay_write(&process->relays[pipe], job->input, count);
  }
}

static void lend_buffer(uv_handle_t *handle, size_t suggested, uv_buf_t *buffer) {
  (void)suggested;
  lk_supervisor *job = ((lk_process *)handle->data)->job;
  *buffer = uv_buf_init(job->input, sizeof job->input);
}

static void follow_reader(uv_timer_t *timer);

static void on_read(uv_stream_t *stream, ssize_t count, const uv_buf_t *buffer) {
  (void)buffer;
  lk_process *process = stream->data;
  if (count > 0) receive(process, (int)((uv_pipe_t *)stream - process->pipes), (size_t)count);
  if (count < 0) uv_read_stop(stream);
  lk_console_report_loss(&process->job->console);
  follow_reader(&process->job->reader_poll);
}

static void hold_stream(lk_supervisor *job, int stream, bool held) {
  job->attempt->held[stream] = held;
  for (int i = 0; i < job->process_count; i++) {
    lk_process *process = &job->attempt->processes[i];
    uv_stream_t *pipe = (uv_stream_t *)&process->pipes[stream];
    if (process->running) held ? uv_read_stop(pipe) : uv_read_start(pipe, lend_buffer, on_read);
  }
}

/* Once a reader is too far behind, the ranks are left to block as they print. That is no fault of theirs, so
 * their timeouts pause meanwhile. */
static void follow_reader(uv_timer_t *timer) {
  lk_supervisor *job = timer->data;
  bool was_held = false, is_held = false;
  for (int stream = 0; stream < LK_STREAM_COUNT; stream++) {
    bool held = job->attempt->held[stream], full = lk_outlet_is_full(job->console.screens[stream]->outlet);
    if (full != held) hold_stream(job, stream, full);
    was_held = was_held || held;
    is_held = is_held || full;
  }
  if (is_held == was_held) return;
  lk_processes_order(job, is_held ? LK_ORDER_PAUSE_TIMEOUTS : LK_ORDER_RESUME_TIMEOUTS);
  if (is_held)
    uv_timer_start(timer, follow_reader, READER_POLL_MS, READER_POLL_MS);
  else
    uv_timer_stop(timer);
}

/* Reads what is in a pipe, which by now is all that the rank wrote. Waiting for the pipe to close could mean
 * waiting for a stray daemon. */
static void drain(lk_process *process, int pipe) {
  uv_os_fd_t fd;
  int left = 0;
  uv_read_stop((uv_stream_t *)&process->pipes[pipe]);
  if (uv_fileno((uv_handle_t *)&process->pipes[pipe], &fd) != 0 || ioctl(fd, FIONREAD, &left) != 0) return;
  for (ssize_t count; left > 0 && (count = read(fd, process->job->input, sizeof process->job->input)) > 0;
       left -= (int)count) {
    receive(process, pipe, (size_t)count);
  }
}

static void on_exit_of_rank(uv_process_t *handle, int64_t exit_code, int signal) {
  lk_process *process = handle->data;
  process->running = false;
  kill(-handle->pid, SIGKILL); /* This kills whatever the rank left in its process group. */
  for (int pipe = 0; pipe < LK_PIPE_COUNT; pipe++) drain(process, pipe);
  for (int stream = 0; stream < LK_STREAM_COUNT; stream++) lk_relay_close(&process->relays[stream]);
  lk_supervisor_note_exit(process->job, process->rank, (int)exit_code, signal);
}

static void on_closed(uv_handle_t *handle) { ((lk_process *)handle->data)->open_handles--; }

static void close_if_opened(uv_handle_t *handle) {
  if (!handle->loop) return;
  ((lk_process *)handle->data)->open_handles++;
  uv_close(handle, on_closed);
}

void lk_process_close(lk_process *process) {
  close_if_opened((uv_handle_t *)&process->handle);
  for (int pipe = 0; pipe < LK_PIPE_COUNT; pipe++) close_if_opened((uv_handle_t *)&process->pipes[pipe]);
  free(process->message);
}

/* Starting */

static int start_pipe(lk_process *process, int pipe, int *child_end) {
  uv_os_fd_t ends[2];
  int error = pipe == LK_CONTROL_PIPE ? uv_socketpair(SOCK_STREAM, 0, ends, 0, 0) : uv_pipe(ends, 0, 0);
  if (error) return error;
  *child_end = ends[1];
  uv_pipe_t *handle = &process->pipes[pipe];
  uv_pipe_init(&process->job->loop, handle, 0);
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

static int spawn(lk_process *process, const int *ends) {
  const lk_supervisor *job = process->job;
  int trace_fd = lk_trace_file_log(&job->trace, process->rank);
  uv_stdio_container_t files[] = {
      [STDIN_FILENO] = {process->rank == 0 && !job->options->is_shell ? UV_INHERIT_FD : UV_IGNORE,
                        .data.fd = STDIN_FILENO},
      [STDOUT_FILENO] = {UV_INHERIT_FD, .data.fd = ends[LK_STDOUT]},
      [STDERR_FILENO] = {UV_INHERIT_FD, .data.fd = ends[LK_STDERR]},
      [LK_JOB_MEMORY_FD] = {UV_INHERIT_FD, .data.fd = job->attempt->memory_fd},
      [LK_JOB_CONTROL_FD] = {UV_INHERIT_FD, .data.fd = ends[LK_CONTROL_PIPE]},
      [LK_JOB_TRACE_FD] = {trace_fd >= 0 ? UV_INHERIT_FD : UV_IGNORE, .data.fd = trace_fd},
  };
  uv_process_options_t options = {.exit_cb = on_exit_of_rank,
                                  .file = job->options->command[0],
                                  .args = (char **)job->options->command,
                                  /* This gives the rank a process group of its own. */
                                  .flags = UV_PROCESS_DETACHED,
                                  .stdio_count = LK_LENGTH(files),
                                  .stdio = files};
  char number[16];
  snprintf(number, sizeof number, "%d", process->rank);
  setenv(LK_JOB_VARIABLE, number, 1);
  if (job->options->gpus > 0 && job->options->gpus < job->process_count) disguise_as_own_host(process->rank);
  int error = uv_spawn(&process->job->loop, &process->handle, &options);
  process->handle.data = process;
  unsetenv(LK_JOB_VARIABLE);
  return error;
}

lk_status lk_process_start(lk_supervisor *job, lk_process *process, int rank) {
  *process = (lk_process){.job = job, .rank = rank};
  for (int stream = 0; stream < LK_STREAM_COUNT; stream++) {
    lk_relay *relay = &process->relays[stream];
    relay->screen = job->console.screens[stream];
    if (job->options->ranks > 1) snprintf(relay->prefix, sizeof relay->prefix, "[%d] ", rank);
  }
  int ends[LK_PIPE_COUNT] = {-1, -1, -1}, error = 0;
  for (int pipe = 0; pipe < LK_PIPE_COUNT && !error; pipe++) error = start_pipe(process, pipe, &ends[pipe]);
  if (!error) error = spawn(process, ends);
  for (int pipe = 0; pipe < LK_PIPE_COUNT; pipe++) {
    if (ends[pipe] >= 0) close(ends[pipe]);
  }
  if (error)
    return LK_FAIL(LK_ERROR_IO, "cannot start rank %d (%s): %s", rank, job->options->command[0],
                   uv_strerror(error));
  process->running = true;
  job->attempt->running++;
  return LK_OK;
}
