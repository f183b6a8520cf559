#include "launch/keep.h"

#include <errno.h>
#include <fcntl.h>
#include <limits.h>
#include <stdbool.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/stat.h>
#include <unistd.h>

static bool begins_with(const char *path, const char *signature) {
  char start[64] = {0};
  int fd = open(path, O_RDONLY | O_CLOEXEC);
  bool begins =
      fd >= 0 && read(fd, start, sizeof start - 1) >= 0 && strncmp(start, signature, strlen(signature)) == 0;
  if (fd >= 0) close(fd);
  return begins;
}

static bool set_aside(const char *path) {
  char other[PATH_MAX + 16];
  int number = 0;
  do snprintf(other, sizeof other, "%s.%d", path, ++number);
  while (lstat(other, &(struct stat){0}) == 0);
  return rename(path, other) == 0;
}

int lk_open_keeping_old(const char *path, const char *signature) {
  struct stat old;
  char target[PATH_MAX]; /* A symbolic link stays in place, and leads to the new file. */
  if (stat(path, &old) == 0 && S_ISREG(old.st_mode) && old.st_size > 0) {
    if (!realpath(path, target)) return -1;
    path = target;
    if (!begins_with(path, signature)) {
      errno = EEXIST;
      return -1;
    }
    if (!set_aside(path)) return -1;
  }
  return open(path, O_WRONLY | O_CREAT | O_CLOEXEC, 0666);
}
