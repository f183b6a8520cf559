#include "comm/history.h"

#include "base/heap.h"

#include <pthread.h>

enum { DEPTH = 256 };

typedef struct known_lane {
  const lk_lane *lane;
  lk_call_id id;
} known_lane;

static pthread_mutex_t lock = PTHREAD_MUTEX_INITIALIZER; /* for the count and the descriptors */
static lk_past_call calls[DEPTH];
static uint64_t call_count;
static known_lane *lanes;
static size_t lane_count, lane_capacity;

static lk_past_call *call_of(uint64_t serial) { return &calls[serial % DEPTH]; }

static uint64_t oldest_serial(void) { return call_count < DEPTH ? 1 : call_count - DEPTH + 1; }

static bool same_lane(const lk_call_id *a, const lk_call_id *b) {
  return a->group == b->group && a->epoch == b->epoch && a->sender == b->sender && a->receiver == b->receiver;
}

lk_status lk_history_add_lane(const lk_group *group, const lk_lane *lane) {
  LK_TRY(LK_RESERVE(lanes, lane_capacity, lane_count + 1));
  bool paired = lane->board.name.lane != 0;
  const int *ranks = lane->board.ranks;
  lk_call_id id = {.group = group->ordinal,
                   .epoch = lane->board.name.epoch,
                   .sender = paired ? ranks[0] : -1,
                   .receiver = paired ? ranks[1] : -1};
  lanes[lane_count++] = (known_lane){lane, id};
  return LK_OK;
}

lk_call_id lk_history_id(const lk_lane *lane, uint64_t sequence) {
  size_t i = 0;
  while (lanes[i].lane != lane) i++;
  lk_call_id id = lanes[i].id;
  id.sequence = sequence;
  return id;
}

const lk_lane *lk_history_lane(const lk_call_id *id) {
  for (size_t i = 0; i < lane_count; i++) {
    if (same_lane(&lanes[i].id, id)) return lanes[i].lane;
  }
  return NULL;
}

static void release_events(lk_past_call *past) {
  if (past->done) {
    lk_device *device = past->link->device;
    device->table->event_destroy(device, past->done);
    device->table->event_destroy(device, past->reached);
  }
  past->done = past->reached = NULL;
}

void lk_history_release_events(void) {
  for (int i = 0; i < DEPTH; i++) release_events(&calls[i]);
}

void lk_history_add(lk_work *work) {
  pthread_mutex_lock(&lock);
  work->serial = ++call_count;
  lk_past_call *past = call_of(work->serial);
  release_events(past);
  bool queued = work->transport && work->transport->queued && !work->recording;
  past->serial = work->serial;
  past->lane = work->lane;
  past->sequence = work->sequence;
  past->call = work->call;
  past->link = queued ? work->link : NULL;
  past->work = queued ? work : NULL;
  pthread_mutex_unlock(&lock);
}

void lk_history_note_delivery(lk_work *work, lk_event *reached) {
  lk_past_call *past = call_of(work->serial);
  if (past->work == work) past->work = NULL;
  if (!reached) return;
  if (past->serial != work->serial) {
    work->link->device->table->event_destroy(work->link->device, reached);
    return;
  }
  past->done = work->queued;
  past->reached = reached;
  past->last_before_delivery = call_count;
  work->queued = NULL;
}

void lk_history_describe(char recent[LK_RECENT_CALLS][256]) {
  pthread_mutex_lock(&lock);
  for (uint64_t age = 0; age < LK_RECENT_CALLS && age < call_count; age++) {
    lk_text text = lk_text_over(recent[LK_RECENT_CALLS - 1 - age], sizeof recent[0]);
    lk_text_add(&text, "#%llu ", (unsigned long long)(call_count - age));
    lk_descriptor_describe(&call_of(call_count - age)->call, &text);
  }
  pthread_mutex_unlock(&lock);
}

/* A device that fails is the business of whoever waits for it. */
static bool is_pending(const lk_past_call *past, lk_event *event) {
  bool passed = true;
  lk_device *device = past->link->device;
  return event && device->table->event_peek(device, event, &passed) == LK_OK && !passed;
}

static bool is_unfinished(const lk_past_call *past) {
  if (!past->link || past->lane->broken) return false;
  return is_pending(past, past->work ? past->work->queued : past->done);
}

static bool share_stream(const lk_past_call *a, const lk_past_call *b) {
  return a->link && b->link && a->link->stream == b->link->stream;
}

lk_blockage lk_history_find_blockage(void) {
  lk_blockage found = {0};
  for (uint64_t serial = oldest_serial(); serial <= call_count && !found.awaited; serial++) {
    const lk_past_call *past = call_of(serial);
    if (past->reached && is_unfinished(past) && !is_pending(past, past->reached)) found.awaited = past;
  }
  for (uint64_t serial = oldest_serial(); found.awaited && serial <= found.awaited->serial; serial++) {
    const lk_past_call *past = call_of(serial);
    if (share_stream(past, found.awaited) && is_unfinished(past)) return (lk_blockage){past, found.awaited};
  }
  return (lk_blockage){0};
}

bool lk_history_is_behind(const lk_blockage *blockage, const lk_call_id *id) {
  if (!blockage->stuck) return false;
  const lk_lane *lane = lk_history_lane(id);
  for (uint64_t serial = blockage->stuck->serial + 1; serial <= call_count; serial++) {
    const lk_past_call *past = call_of(serial);
    if (past->lane != lane || past->sequence != id->sequence || !past->link) continue;
    /* Each call follows what the compute stream held when it was made. */
    return share_stream(past, blockage->stuck) || serial > blockage->awaited->last_before_delivery;
  }
  return false;
}
