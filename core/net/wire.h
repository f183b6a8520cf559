/* Frames of bounded size over a socket. A wire that fails stays failed, and then takes and gives nothing
 * more than what it had already read. */
#pragma once

#include "net/socket.h"

#include <stddef.h>
#include <stdint.h>

typedef struct lk_bytes {
  const char *data;
  size_t length;
} lk_bytes;

#define LK_BYTES_OF(object) ((lk_bytes){(const char *)&(object), sizeof(object)})

/* Copies bytes that are exactly as long as the object. */
bool lk_bytes_read(lk_bytes bytes, void *object, size_t size);

/* Makes a peer's text safe to print: it ends within its buffer, and cannot steer a terminal. Returns it. */
char *lk_make_printable(char *text, size_t capacity);

typedef struct lk_queue {
  char *data;
  size_t start, end, capacity;
} lk_queue;

typedef struct lk_wire {
  int fd;
  int error;    /* an errno: EPIPE once the other end has closed, and EMSGSIZE if it exceeded the limit */
  size_t limit; /* on the length of a frame that comes in */
  lk_queue in, out;
} lk_wire;

typedef struct lk_frame {
  uint32_t type;
  lk_bytes body; /* not aligned; valid until the wire is next read */
} lk_frame;

#define LK_NO_WIRE ((lk_wire){.fd = -1})

void lk_wire_close(lk_wire *wire);

/* These never block. What cannot be written at once waits for a flush, which says whether all has gone. */
void lk_wire_send(lk_wire *wire, uint32_t type, lk_bytes body);
bool lk_wire_flush(lk_wire *wire);
/* The oldest frame, if it has come whole. It stays the oldest until it is dropped. */
bool lk_wire_peek(lk_wire *wire, lk_frame *frame);
void lk_wire_drop(lk_wire *wire, const lk_frame *frame);

/* These wait, and fail the wire with ETIMEDOUT at the deadline. */
bool lk_wire_drain(lk_wire *wire, double deadline);
bool lk_wire_receive(lk_wire *wire, double deadline, lk_frame *frame);

/* Why it failed. */
const char *lk_wire_problem(const lk_wire *wire);
