#include "shell/redirect.h"

#include <errno.h>
#include <fcntl.h>
#include <stdio.h>
#include <string.h>
#include <unistd.h>

/* The pipe is never closed, since a child that was started meanwhile may still write to it. */
static int ends[2] = {-1, -1};
static int originals[] = {[STDOUT_FILENO] = -1, [STDERR_FILENO] = -1};

lk_status lk_redirect_set(bool on) {
  if (ends[0] < 0 && !on) return LK_OK;
  if (ends[0] < 0) {
    for (int fd = STDOUT_FILENO; fd <= STDERR_FILENO; fd++) {
      if (originals[fd] < 0) originals[fd] = fcntl(fd, F_DUPFD_CLOEXEC, STDERR_FILENO + 1);
    }
    if (originals[STDOUT_FILENO] < 0 || originals[STDERR_FILENO] < 0 || pipe2(ends, O_CLOEXEC) != 0)
      return LK_FAIL(LK_ERROR_IO, "cannot redirect this rank's output: %s", strerror(errno));
    fcntl(ends[0], F_SETFL, O_NONBLOCK);
  }
  for (int fd = STDOUT_FILENO; fd <= STDERR_FILENO; fd++) dup2(on ? ends[1] : originals[fd], fd);
  return LK_OK;
}

int lk_redirect_fd(void) { return ends[0]; }

lk_bytes lk_redirect_read(void) {
  static char buffer[1 << 16];
  ssize_t count = ends[0] < 0 ? 0 : read(ends[0], buffer, sizeof buffer);
  return (lk_bytes){buffer, (size_t)LK_MAX(count, 0)};
}

void lk_redirect_pass_on(lk_bytes bytes) {
  for (ssize_t count; bytes.length > 0; bytes.data += count, bytes.length -= (size_t)count) {
    count = write(originals[STDOUT_FILENO], bytes.data, bytes.length);
    if (count < 0) return;
  }
}
