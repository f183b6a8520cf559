/* A wire carries frames of bounded size over a socket. A wire that fails stays failed. It then sends nothing,
 * and gives only the frames that it had already read. */
#pragma once

#include "net/socket.h"

#include <stddef.h>
#include <stdint.h>

typedef struct lk_bytes {
  const char *data;
  size_t length;
} lk_bytes;

#define LK_BYTES_OF(object) ((lk_bytes){(const char *)&(object), sizeof(object)})

/* Copies the bytes if they are exactly as long as the object, and returns whether they were. */
bool lk_bytes_read(lk_bytes bytes, void *object, size_t size);

/* Makes a peer's text safe to print, and returns it. The text then ends within its buffer, and cannot steer a
 * terminal. */
char *lk_make_printable(char *text, size_t capacity);

typedef struct lk_queue {
  char *data;
  size_t start, end, capacity;
} lk_queue;

typedef struct lk_wire {
  int fd;
  /* This errno is EPIPE once the other end has closed, and EMSGSIZE if it exceeded the limit. */
  int error;
  size_t limit; /* An incoming frame may be at most this long. */
  lk_queue in, out;
} lk_wire;

typedef struct lk_frame {
  uint32_t type;
  lk_bytes body; /* The body is not aligned, and is valid until the wire is next read. */
} lk_frame;

#define LK_NO_WIRE ((lk_wire){.fd = -1})

void lk_wire_close(lk_wire *wire);

/* These never block. What cannot be written at once waits for a flush, which says whether all has gone. */
void lk_wire_send(lk_wire *wire, uint32_t type, lk_bytes body);
bool lk_wire_flush(lk_wire *wire);
/* Gives the oldest frame, if it has arrived whole. It stays the oldest until it is dropped. */
bool lk_wire_peek(lk_wire *wire, lk_frame *frame);
void lk_wire_drop(lk_wire *wire, const lk_frame *frame);

/* These wait, and fail the wire with ETIMEDOUT at the deadline. */
bool lk_wire_drain(lk_wire *wire, double deadline);
bool lk_wire_receive(lk_wire *wire, double deadline, lk_frame *frame);

/* Says why the wire failed. */
const char *lk_wire_problem(const lk_wire *wire);
