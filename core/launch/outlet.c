#include "launch/outlet.h"

#include "base/heap.h"
#include "base/threads.h"

#include <errno.h>
#include <poll.h>
#include <pthread.h>
#include <signal.h>
#include <string.h>
#include <unistd.h>

enum { FULL_BYTES = 4 << 20 };

typedef struct buffer {
  char *bytes;
  size_t length, capacity;
} buffer;

struct lk_outlet {
  int fd;
  pthread_mutex_t lock;
  pthread_cond_t changed;
  buffer queued, writing;
  int error;
  bool closed; /* Once this is set, the thread frees the outlet. */
};

bool lk_write_fully(int fd, const char *bytes, size_t count) {
  while (count > 0) {
    ssize_t written = write(fd, bytes, count);
    if (written < 0 && errno == EAGAIN)
      poll(&(struct pollfd){.fd = fd, .events = POLLOUT}, 1, -1);
    else if (written < 0 && errno != EINTR)
      return false;
    if (written < 0) continue;
    bytes += written;
    count -= (size_t)written;
  }
  return true;
}

static void note_error(lk_outlet *outlet, int error) {
  if (!outlet->error && error != EPIPE) outlet->error = error;
}

static void *write_out(void *data) {
  lk_outlet *outlet = data;
  pthread_mutex_lock(&outlet->lock);
  while (!outlet->closed) {
    if (outlet->queued.length == 0) {
      pthread_cond_wait(&outlet->changed, &outlet->lock);
      continue;
    }
    buffer batch = outlet->queued;
    outlet->queued = outlet->writing;
    outlet->writing = batch;
    pthread_mutex_unlock(&outlet->lock);
    /* This thread takes no signals, but a reader that has left should end the job as it would any program. */
    int error = lk_write_fully(outlet->fd, batch.bytes, batch.length) ? 0 : errno;
    if (error == EPIPE) kill(getpid(), SIGPIPE);
    pthread_mutex_lock(&outlet->lock);
    note_error(outlet, error);
    outlet->writing.length = 0;
    pthread_cond_broadcast(&outlet->changed);
  }
  pthread_mutex_unlock(&outlet->lock);
  free(outlet->queued.bytes);
  free(outlet->writing.bytes);
  free(outlet);
  return NULL;
}

lk_status lk_outlet_open(int fd, lk_outlet **out) {
  lk_outlet *outlet = NULL;
  LK_TRY(LK_NEW(outlet, 1));
  *outlet = (lk_outlet){.fd = fd, .lock = PTHREAD_MUTEX_INITIALIZER, .changed = PTHREAD_COND_INITIALIZER};
  lk_status status = lk_thread_start("lk-output", write_out, outlet);
  if (status == LK_OK)
    *out = outlet;
  else
    free(outlet);
  return status;
}

static bool is_empty(const lk_outlet *outlet) { return outlet->queued.length + outlet->writing.length == 0; }

void lk_outlet_write(lk_outlet *outlet, const char *bytes, size_t count) {
  if (count == 0) return;
  pthread_mutex_lock(&outlet->lock);
  buffer *queued = &outlet->queued;
  if (LK_RESERVE(queued->bytes, queued->capacity, queued->length + count) == LK_OK) {
    memcpy(queued->bytes + queued->length, bytes, count);
    queued->length += count;
    pthread_cond_broadcast(&outlet->changed);
  } else { /* There is no memory for the queue, and blocking is better than losing output. */
    while (!is_empty(outlet)) pthread_cond_wait(&outlet->changed, &outlet->lock);
    if (!lk_write_fully(outlet->fd, bytes, count)) note_error(outlet, errno);
  }
  pthread_mutex_unlock(&outlet->lock);
}

bool lk_outlet_is_full(lk_outlet *outlet) {
  pthread_mutex_lock(&outlet->lock);
  bool full = outlet->queued.length >= FULL_BYTES;
  pthread_mutex_unlock(&outlet->lock);
  return full;
}

int lk_outlet_error(lk_outlet *outlet) {
  pthread_mutex_lock(&outlet->lock);
  int error = outlet->error;
  pthread_mutex_unlock(&outlet->lock);
  return error;
}

bool lk_outlet_flush(lk_outlet *outlet, double seconds) {
  struct timespec limit;
  clock_gettime(CLOCK_REALTIME, &limit);
  long nanoseconds = limit.tv_nsec + (long)(seconds * 1e9);
  limit = (struct timespec){limit.tv_sec + nanoseconds / 1000000000, nanoseconds % 1000000000};
  pthread_mutex_lock(&outlet->lock);
  while (!is_empty(outlet) && pthread_cond_timedwait(&outlet->changed, &outlet->lock, &limit) == 0) {
  }
  bool flushed = is_empty(outlet);
  pthread_mutex_unlock(&outlet->lock);
  return flushed;
}

void lk_outlet_close(lk_outlet *outlet) {
  if (!outlet) return;
  pthread_mutex_lock(&outlet->lock);
  outlet->closed = true;
  pthread_cond_broadcast(&outlet->changed);
  pthread_mutex_unlock(&outlet->lock);
}
