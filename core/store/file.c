/* Implements a store in a file. The file holds a signature, and then a log of the requests that changed
 * something, which each process replays into a table of its own. Two bytes serve as locks, which the kernel
 * releases when a process dies. One is held for the length of a request, and the other is shared by all who
 * have the file open. */
#include "store/table.h"

#include "base/heap.h"
#include "base/threads.h"

#include <errno.h>
#include <fcntl.h>
#include <stdio.h>
#include <string.h>
#include <sys/queue.h>
#include <sys/stat.h>
#include <sys/uio.h>
#include <unistd.h>

enum { TURN_BYTE, PRESENCE_BYTE };

static const char signature[] = "lockstep store 1\n";
static const double turn_seconds = 60, pause_seconds = 500e-6;

typedef struct file_store {
  lk_store store;
  int fd;
  char *path; /* The path is absolute, since the file is removed much later. */
  off_t replayed;
  lk_table table;
  LIST_ENTRY(file_store) in_use;
} file_store;

static LIST_HEAD(, file_store) in_use = LIST_HEAD_INITIALIZER(in_use);

static lk_status fail(const file_store *file, const char *action) {
  return LK_FAIL(LK_ERROR_IO, "cannot %s %s: %s", action, file->store.name, strerror(errno));
}

static bool try_lock(const file_store *file, int byte, short type) {
  return fcntl(file->fd, F_OFD_SETLK, &(struct flock){.l_type = type, .l_start = byte, .l_len = 1}) == 0;
}

static lk_status take_turn(const file_store *file) {
  double deadline = lk_clock_now() + turn_seconds;
  while (!try_lock(file, TURN_BYTE, F_WRLCK)) {
    if ((errno != EAGAIN && errno != EACCES) || lk_clock_now() > deadline) return fail(file, "lock");
    lk_clock_sleep(pause_seconds);
  }
  return LK_OK;
}

static bool is_alone(const file_store *file) {
  struct flock others = {.l_type = F_WRLCK, .l_start = PRESENCE_BYTE, .l_len = 1};
  return fcntl(file->fd, F_OFD_GETLK, &others) == 0 && others.l_type == F_UNLCK;
}

static void forget(file_store *file) {
  lk_table_clear(&file->table);
  file->replayed = sizeof signature - 1;
}

static lk_status catch_up(file_store *file) {
  for (;;) {
    uint32_t length = 0;
    ssize_t got = pread(file->fd, &length, sizeof length, file->replayed);
    if (got <= 0) return got == 0 ? LK_OK : fail(file, "read");
    LK_AUTO_FREE char *request = NULL;
    bool whole = got == sizeof length && length <= LK_MAX_REQUEST_BYTES, changed = false;
    if (whole) LK_TRY(LK_NEW(request, length + 1));
    whole = whole && pread(file->fd, request, length, file->replayed + got) == length;
    if (!whole ||
        lk_table_apply(&file->table, (lk_bytes){request, length}, &(lk_bytes){0}, &changed) != LK_OK)
      return LK_FAIL(LK_ERROR_IO, "%s is damaged; remove it", file->store.name);
    file->replayed += got + length;
  }
}

static lk_status apply_and_log(file_store *file, lk_bytes encoded, lk_bytes *value) {
  bool changed = false;
  LK_TRY(catch_up(file));
  LK_TRY(lk_table_apply(&file->table, encoded, value, &changed));
  if (!changed) return LK_OK;
  uint32_t length = (uint32_t)encoded.length;
  struct iovec record[] = {{&length, sizeof length}, {(void *)encoded.data, length}};
  errno = ENOSPC; /* A short write sets no errno. */
  if (pwritev(file->fd, record, 2, file->replayed) == (ssize_t)(sizeof length + length)) {
    file->replayed += (off_t)(sizeof length + length);
    return LK_OK;
  }
  lk_status status = fail(file, "write");
  if (ftruncate(file->fd, file->replayed) != 0) status = fail(file, "repair");
  forget(file); /* The table now holds a change that the log lacks. */
  return status;
}

static lk_status ask(lk_store *store, lk_bytes encoded, lk_bytes *value) {
  file_store *file = (file_store *)store;
  LK_TRY(take_turn(file));
  lk_status status = apply_and_log(file, encoded, value);
  try_lock(file, TURN_BYTE, F_UNLCK);
  return status;
}

static bool is_at_its_path(const file_store *file) {
  struct stat opened, named;
  return fstat(file->fd, &opened) == 0 && stat(file->path, &named) == 0 && opened.st_dev == named.st_dev &&
         opened.st_ino == named.st_ino;
}

static void destroy(file_store *file) {
  if (file->fd >= 0) close(file->fd);
  lk_table_clear(&file->table);
  free(file->path);
  free(file);
}

static void close_store(lk_store *store) {
  file_store *file = (file_store *)store;
  bool last = take_turn(file) == LK_OK && is_alone(file) && catch_up(file) == LK_OK;
  if (last && (store->disposable || lk_table_has(&file->table, LK_STORE_JOB_KEY)) && is_at_its_path(file))
    unlink(file->path);
  LIST_REMOVE(file, in_use);
  destroy(file);
}

/* A script that calls os.exit closes nothing, so the stores are closed as the process exits. */
__attribute__((destructor)) static void close_all(void) {
  for (file_store *file = LIST_FIRST(&in_use), *next; file; file = next) {
    next = LIST_NEXT(file, in_use);
    close_store(&file->store);
  }
}

/* The last user of an earlier job may remove the file after this process opens it and before it gets the
 * lock. */
static lk_status open_and_take_turn(file_store *file, const char *path) {
  do {
    if (file->fd >= 0) close(file->fd);
    free(file->path);
    file->path = NULL;
    file->fd = open(path, O_RDWR | O_CREAT | O_CLOEXEC | O_NONBLOCK | O_NOCTTY, 0600);
    struct stat kind;
    if (file->fd < 0 || fstat(file->fd, &kind) != 0) return fail(file, "open");
    LK_REQUIRE(S_ISREG(kind.st_mode), "%s is not a regular file", file->store.name);
    LK_TRY(take_turn(file));
    file->path = realpath(path, NULL);
    if (!file->path && (errno != ENOENT || kind.st_nlink == 0)) return fail(file, "find");
  } while (!file->path || !is_at_its_path(file));
  return LK_OK;
}

static lk_status enter(file_store *file, const char *path) {
  LK_TRY(open_and_take_turn(file, path));
  char start[sizeof signature] = {0};
  ssize_t length = sizeof signature - 1, got = pread(file->fd, start, (size_t)length, 0);
  if (got == 0 && pwrite(file->fd, signature, (size_t)length, 0) != length) return fail(file, "write");
  LK_REQUIRE(
      got == 0 || strcmp(start, signature) == 0,
      "%s is stale or is something else: it has contents that no store wrote; remove it, or name another",
      file->store.name);
  forget(file);
  LK_TRY(catch_up(file));
  LK_REQUIRE(!lk_table_has(&file->table, LK_STORE_JOB_KEY) || !is_alone(file),
             "%s is stale: an earlier job was killed and left it behind; remove it, or name another",
             file->store.name);
  if (!try_lock(file, PRESENCE_BYTE, F_RDLCK)) return fail(file, "lock");
  try_lock(file, TURN_BYTE, F_UNLCK);
  return LK_OK;
}

lk_status lk_store_open_file(const char *path, lk_store **out) {
  file_store *file = NULL;
  LK_TRY(LK_NEW(file, 1));
  *file = (file_store){{ask, close_store}, .fd = -1};
  snprintf(file->store.name, sizeof file->store.name, "the store file %s", path);
  lk_status status = enter(file, path);
  if (status != LK_OK) {
    destroy(file);
    return status;
  }
  LIST_INSERT_HEAD(&in_use, file, in_use);
  *out = &file->store;
  return LK_OK;
}
