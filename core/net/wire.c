#include "net/wire.h"

#include "base/heap.h"

#include <errno.h>
#include <poll.h>
#include <string.h>
#include <unistd.h>

enum { READ_BYTES = 1 << 16 };

typedef struct header {
  uint32_t type, length;
} header;

bool lk_bytes_read(lk_bytes bytes, void *object, size_t size) {
  if (bytes.length == size) memcpy(object, bytes.data, size);
  return bytes.length == size;
}

char *lk_make_printable(char *text, size_t capacity) {
  text[capacity - 1] = '\0';
  for (char *each = text; *each; each++) {
    if ((unsigned char)*each < ' ' && *each != '\n' && *each != '\t') *each = '?';
  }
  return text;
}

/* Returns a place for `count` more bytes, or NULL if there is no memory. */
static char *make_room(lk_wire *wire, lk_queue *queue, size_t count) {
  if (queue->start > 0) memmove(queue->data, queue->data + queue->start, queue->end - queue->start);
  queue->end -= queue->start;
  queue->start = 0;
  if (LK_RESERVE(queue->data, queue->capacity, queue->end + count) == LK_OK) return queue->data + queue->end;
  wire->error = ENOMEM;
  return NULL;
}

void lk_wire_close(lk_wire *wire) {
  if (wire->fd >= 0) close(wire->fd);
  free(wire->in.data);
  free(wire->out.data);
  *wire = LK_NO_WIRE;
}

static void note_failure(lk_wire *wire) {
  if (errno != EAGAIN && errno != EINTR) wire->error = errno == ECONNRESET ? EPIPE : errno;
}

bool lk_wire_flush(lk_wire *wire) {
  lk_queue *out = &wire->out;
  while (!wire->error && out->start < out->end) {
    ssize_t sent = send(wire->fd, out->data + out->start, out->end - out->start, MSG_NOSIGNAL);
    if (sent < 0) {
      note_failure(wire);
      return false;
    }
    out->start += (size_t)sent;
  }
  return !wire->error;
}

void lk_wire_send(lk_wire *wire, uint32_t type, lk_bytes body) {
  header head = {type, (uint32_t)body.length};
  char *place = wire->error ? NULL : make_room(wire, &wire->out, sizeof head + body.length);
  if (!place) return;
  memcpy(place, &head, sizeof head);
  if (body.length) memcpy(place + sizeof head, body.data, body.length);
  wire->out.end += sizeof head + body.length;
  lk_wire_flush(wire);
}

static bool read_more(lk_wire *wire) {
  size_t most = LK_MIN(sizeof(header) + wire->limit, READ_BYTES);
  char *place = wire->error ? NULL : make_room(wire, &wire->in, most);
  if (!place) return false;
  ssize_t count = recv(wire->fd, place, most, 0);
  if (count < 0) note_failure(wire);
  if (count == 0) wire->error = EPIPE;
  if (count > 0) wire->in.end += (size_t)count;
  return count > 0;
}

bool lk_wire_peek(lk_wire *wire, lk_frame *frame) {
  const lk_queue *in = &wire->in;
  do {
    header head;
    if (in->end - in->start < sizeof head) continue;
    memcpy(&head, in->data + in->start, sizeof head);
    if (head.length > wire->limit) {
      wire->error = EMSGSIZE;
    } else if (in->end - in->start >= sizeof head + head.length) {
      *frame = (lk_frame){head.type, {in->data + in->start + sizeof head, head.length}};
      return true;
    }
  } while (read_more(wire));
  return false;
}

void lk_wire_drop(lk_wire *wire, const lk_frame *frame) {
  wire->in.start += sizeof(header) + frame->body.length;
}

static bool await(lk_wire *wire, short events, double deadline) {
  if (!wire->error && !lk_socket_await(wire->fd, events, deadline)) wire->error = ETIMEDOUT;
  return !wire->error;
}

bool lk_wire_drain(lk_wire *wire, double deadline) {
  while (!lk_wire_flush(wire)) {
    if (!await(wire, POLLOUT, deadline)) return false;
  }
  return true;
}

bool lk_wire_receive(lk_wire *wire, double deadline, lk_frame *frame) {
  lk_wire_drain(wire, deadline);
  while (!lk_wire_peek(wire, frame)) {
    if (!await(wire, POLLIN, deadline)) return false;
  }
  lk_wire_drop(wire, frame);
  return true;
}

const char *lk_wire_problem(const lk_wire *wire) {
  return wire->error == EPIPE ? "the other end closed the connection" : strerror(wire->error);
}
