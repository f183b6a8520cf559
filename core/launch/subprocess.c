#include "launch/subprocess.h"

#include "base/threads.h"

#include <errno.h>
#include <fcntl.h>
#include <poll.h>
#include <signal.h>
#include <string.h>
#include <sys/prctl.h>
#include <sys/wait.h>
#include <unistd.h>

enum { OUTPUT, ERRORS, STREAM_COUNT };
enum { READING, WRITING };
enum { CANNOT_START = 127, LONGEST_POLL_MS = 1000 };

static const double seconds_after_warning = 1.5;

/* Neither libuv nor posix_spawn can tie a child's life to its parent's. This process may have threads, so
 * the child makes only system calls before exec. */
static pid_t start(const char *const *command, int pipes[STREAM_COUNT][2]) {
  pid_t parent = getpid(), child = fork();
  if (child != 0) return child;
  prctl(PR_SET_PDEATHSIG, SIGKILL);
  bool ready = getppid() == parent && dup2(open("/dev/null", O_RDONLY | O_CLOEXEC), STDIN_FILENO) >= 0 &&
               dup2(pipes[OUTPUT][WRITING], STDOUT_FILENO) >= 0 &&
               dup2(pipes[ERRORS][WRITING], STDERR_FILENO) >= 0;
  if (ready) execv(command[0], (char *const *)command);
  _exit(CANNOT_START);
}

/* Returns false at the end of the stream. */
static bool read_more(int fd, lk_subprocess_text *text) {
  if (text->length == LK_SUBPROCESS_BYTES) {
    text->length /= 2;
    memcpy(text->bytes, text->bytes + text->length, text->length);
  }
  ssize_t count = read(fd, text->bytes + text->length, LK_SUBPROCESS_BYTES - text->length);
  if (count > 0) text->length += (size_t)count;
  return count > 0 || (count < 0 && errno == EINTR);
}

/* Returns false if the deadline came before both streams had ended. */
static bool read_until(double deadline, int pipes[STREAM_COUNT][2], lk_subprocess *out) {
  struct pollfd streams[] = {{pipes[OUTPUT][READING], POLLIN}, {pipes[ERRORS][READING], POLLIN}};
  lk_subprocess_text *texts[] = {&out->output, &out->errors};
  while (streams[OUTPUT].fd >= 0 || streams[ERRORS].fd >= 0) {
    double left_ms = (deadline - lk_clock_now()) * 1000;
    if (left_ms <= 0) return false;
    if (poll(streams, STREAM_COUNT, (int)LK_MIN(left_ms + 1, LONGEST_POLL_MS)) <= 0) continue;
    for (int i = 0; i < STREAM_COUNT; i++) {
      if (streams[i].revents && !read_more(streams[i].fd, texts[i])) streams[i].fd = -1;
    }
  }
  return true;
}

static void close_ends(int pipes[STREAM_COUNT][2], int end) {
  for (int i = 0; i < STREAM_COUNT; i++) {
    if (pipes[i][end] >= 0) close(pipes[i][end]);
  }
}

static lk_status reap(pid_t child, lk_subprocess *out) {
  int status = 0;
  while (waitpid(child, &status, 0) < 0) {
    if (errno != EINTR) return LK_FAIL(LK_ERROR_IO, "cannot learn how a process ended: %s", strerror(errno));
  }
  out->status = WIFSIGNALED(status) ? 128 + WTERMSIG(status) : WEXITSTATUS(status);
  return LK_OK;
}

lk_status lk_subprocess_run(const char *const *command, double seconds, int warning, lk_subprocess *out) {
  out->output.length = out->errors.length = 0;
  int pipes[STREAM_COUNT][2] = {{-1, -1}, {-1, -1}};
  bool ready = access(command[0], X_OK) == 0 && pipe2(pipes[OUTPUT], O_CLOEXEC) == 0 &&
               pipe2(pipes[ERRORS], O_CLOEXEC) == 0;
  pid_t child = ready ? start(command, pipes) : -1;
  lk_status status =
      child > 0 ? LK_OK : LK_FAIL(LK_ERROR_IO, "cannot start %s: %s", command[0], strerror(errno));
  close_ends(pipes, WRITING);
  if (child > 0) {
    out->timed_out = !read_until(lk_clock_now() + seconds, pipes, out);
    if (out->timed_out && warning && kill(child, warning) == 0)
      read_until(lk_clock_now() + seconds_after_warning, pipes, out);
    if (out->timed_out) kill(child, SIGKILL);
    status = reap(child, out);
  }
  close_ends(pipes, READING);
  return status;
}
