/* This header says what a device's back end implements, and what the layers above ask of a device. Work is
 * asynchronous: a call queues it on a stream, and only a host wait observes its result. */
#pragma once

#include "device/device.h"

LK_BEGIN_C

typedef enum lk_device_type { LK_DEVICE_CPU, LK_DEVICE_CUDA, LK_DEVICE_TYPE_COUNT } lk_device_type;

enum { LK_MAX_DEVICES = 64 }; /* of one type */

/* Each back end gives these its own meaning. */
typedef struct lk_stream lk_stream;
typedef struct lk_event lk_event;
typedef struct lk_graph lk_graph;

typedef struct lk_device_table {
  lk_device_type type;
  bool host_memory; /* the host may read and write this device's memory */

  lk_status (*count)(int *count);       /* fails, saying why, rather than count none */
  lk_status (*open)(lk_device *device); /* may set its context and capacity */

  /* LK_ERROR_MEMORY means exhaustion, and leaves the device usable. Memory is aligned to 256 bytes. */
  lk_status (*allocate)(lk_device *device, size_t bytes, void **out);
  /* This may wait for the device. If that wait fails, it returns false, and the memory stays. */
  bool (*release)(lk_device *device, void *data, size_t bytes);
  /* These two are NULL for a device with no virtual memory. The first lengthens an allocation where it is.
   * The second gives back whole pages of one, which lose their contents and return when they are touched. */
  lk_status (*extend)(lk_device *device, void *data, size_t bytes, size_t new_bytes);
  void (*discard)(lk_device *device, void *data, size_t bytes);
  /* This is NULL except in the simulator under AddressSanitizer. It says that work queued from now on may
   * touch only the first `usable` bytes of a block. `is_in_graph` says that the graph being captured owns the
   * block. */
  void (*expose)(lk_device *device, void *data, size_t size, size_t usable, bool is_in_graph);

  lk_status (*stream_create)(lk_device *device, bool urgent, lk_stream **out);
  lk_status (*stream_wait)(lk_device *device, lk_stream *stream, lk_event *event);
  lk_status (*event_create)(lk_device *device, lk_event **out);
  void (*event_destroy)(lk_device *device, lk_event *event);
  lk_status (*event_record)(lk_device *device, lk_event *event, lk_stream *stream);
  /* This never blocks. It also reports a fault that an earlier kernel found, such as an index out of
   * range. */
  lk_status (*event_query)(lk_device *device, lk_event *event, bool *passed);
  /* This is like event_query, but it leaves any fault for the script's own wait. */
  lk_status (*event_peek)(lk_device *device, lk_event *event, bool *passed);

  /* Both are ordered on the compute stream. Once either returns, the host buffer is free to use. */
  lk_status (*upload)(lk_device *device, void *to, const void *host, size_t bytes);
  lk_status (*download)(lk_device *device, void *host, const void *from, size_t bytes);
  /* Copies from another device of this type. The caller orders the two compute streams. */
  lk_status (*copy_from_peer)(lk_device *device, void *to, lk_device *peer, const void *from, size_t bytes);

  /* These are NULL for a device with no graphs. Between the first two, work for the compute stream, and for
   * streams that follow it, goes into a graph instead. `out` may be NULL, to drop that work. */
  lk_status (*graph_begin)(lk_device *device);
  lk_status (*graph_end)(lk_device *device, lk_graph **out);
  lk_status (*graph_launch)(lk_device *device, lk_graph *graph); /* on the compute stream */
  void (*graph_destroy)(lk_device *device, lk_graph *graph);     /* launches that are queued still run */
} lk_device_table;

typedef struct lk_stream_list {
  lk_stream **items;
  size_t count, capacity;
} lk_stream_list;

struct lk_device {
  const lk_device_table *table;
  int index;
  char name[16];
  size_t capacity; /* bytes; larger requests are refused without asking the back end */
  void *context;
  lk_stream *compute;           /* every kernel runs here */
  lk_stream_list group_streams; /* each group's collectives run on one of these */
  lk_stream_list pair_streams;  /* and the transfers from one rank to another on one of these */
  struct lk_allocator *allocator;
};

void lk_device_register(const lk_device_table *table);
lk_status lk_device_open(lk_device_type type, int index, lk_device **out);
bool lk_device_any_is_open(lk_device_type type);
const char *lk_device_type_name(lk_device_type type);

/* Makes an urgent stream, in one of the device's lists. */
lk_status lk_device_add_stream(lk_device *device, lk_stream_list *list, lk_stream **out);
/* Waits for every stream, and fails if one is about to get more work. lk_device_synchronize leaves out the
 * pairs', where a send may await its receiver.
 */
lk_status lk_device_await_idle(lk_device *device);
/* Makes later work on `waiter` follow the work already queued on `source`. */
lk_status lk_stream_follow(lk_device *waiter_device, lk_stream *waiter, lk_device *source_device,
                           lk_stream *source);

/* This is the one way for the host to wait for a device. It polls, because a blocking call behind a stuck
 * collective would hang, and it gives up when the wait callback fails. */
lk_status lk_event_await(lk_device *device, lk_event *event);
/* comm/progress.c sets this, to make progress and serve safepoints during each wait for a GPU. */
typedef lk_status (*lk_wait_callback)(double seconds_waited);
/* `is_launching` says whether a call has been made that is not yet on its stream. */
void lk_device_set_wait_callback(lk_wait_callback callback, bool (*is_launching)(const lk_device *device));
bool lk_device_is_launching(const lk_device *device);

/* Copies bytes between any two devices. */
lk_status lk_device_copy(lk_device *to_device, void *to, lk_device *from_device, const void *from,
                         size_t bytes);

LK_END_C
