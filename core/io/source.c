#include "io/source.h"

#include <errno.h>
#include <fcntl.h>
#include <string.h>
#include <sys/stat.h>
#include <unistd.h>

lk_status lk_source_open(const char *path, lk_source *out) {
  out->fd = open(path, O_RDONLY | O_CLOEXEC | O_NONBLOCK); /* a named pipe is refused, not waited for */
  struct stat file;
  LK_EXPECT(out->fd >= 0 && fstat(out->fd, &file) == 0, "cannot open %s: %s", path, strerror(errno));
  LK_EXPECT(S_ISREG(file.st_mode), "cannot read %s: it is %s", path,
            S_ISDIR(file.st_mode) ? "a directory" : "not a regular file");
  out->size = file.st_size;
  return LK_OK;
}

lk_status lk_source_read(const lk_source *source, long long offset, void *buffer, size_t bytes) {
  if (source->read) return source->read(source->context, offset, buffer, bytes);
  for (size_t done = 0; done < bytes;) {
    ssize_t count = pread(source->fd, (char *)buffer + done, bytes - done, (off_t)offset + (off_t)done);
    if (count < 0 && errno == EINTR) continue;
    LK_EXPECT(count > 0, "%s", count < 0 ? strerror(errno) : "it was truncated while it was being read");
    done += (size_t)count;
  }
  return LK_OK;
}

void lk_source_close(lk_source *source) {
  if (source->fd >= 0) close(source->fd);
  source->fd = -1;
}
