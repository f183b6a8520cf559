#include "comm/flight_recorder.h"

#include "base/heap.h"

#include <pthread.h>

enum { DEPTH = 256 };

typedef struct known_channel {
  const lk_channel *channel;
  lk_call_id id;
} known_channel;

static pthread_mutex_t lock = PTHREAD_MUTEX_INITIALIZER; /* The lock guards the count and the descriptors. */
static lk_flight_record calls[DEPTH];
static uint64_t call_count;
static known_channel *channels;
static size_t channel_count, channel_capacity;

static lk_flight_record *call_of(uint64_t serial) { return &calls[serial % DEPTH]; }

static uint64_t oldest_serial(void) { return call_count < DEPTH ? 1 : call_count - DEPTH + 1; }

static bool same_channel(const lk_call_id *a, const lk_call_id *b) {
  return a->group == b->group && a->generation == b->generation && a->sender == b->sender &&
         a->receiver == b->receiver;
}

lk_status lk_flight_recorder_add_channel(const lk_group *group, const lk_channel *channel) {
  LK_TRY(LK_RESERVE(channels, channel_capacity, channel_count + 1));
  bool paired = channel->board.name.channel != 0;
  const int *ranks = channel->board.ranks;
  lk_call_id id = {.group = group->ordinal,
                   .generation = channel->board.name.generation,
                   .sender = paired ? ranks[0] : -1,
                   .receiver = paired ? ranks[1] : -1};
  channels[channel_count++] = (known_channel){channel, id};
  return LK_OK;
}

lk_call_id lk_flight_recorder_id(const lk_channel *channel, uint64_t sequence) {
  size_t i = 0;
  while (channels[i].channel != channel) i++;
  lk_call_id id = channels[i].id;
  id.sequence = sequence;
  return id;
}

const lk_channel *lk_flight_recorder_channel(const lk_call_id *id) {
  for (size_t i = 0; i < channel_count; i++) {
    if (same_channel(&channels[i].id, id)) return channels[i].channel;
  }
  return NULL;
}

static void release_events(lk_flight_record *past) {
  if (past->done) {
    lk_device *device = past->communicator->device;
    device->table->event_destroy(device, past->done);
    device->table->event_destroy(device, past->reached);
  }
  past->done = past->reached = NULL;
}

void lk_flight_recorder_release_events(void) {
  for (int i = 0; i < DEPTH; i++) release_events(&calls[i]);
}

void lk_flight_recorder_add(lk_work *work) {
  pthread_mutex_lock(&lock);
  work->serial = ++call_count;
  lk_flight_record *past = call_of(work->serial);
  release_events(past);
  bool queued = work->transport && work->transport->queued && !work->capture;
  past->serial = work->serial;
  past->channel = work->channel;
  past->sequence = work->sequence;
  past->call = work->call;
  past->communicator = queued ? work->communicator : NULL;
  past->work = queued ? work : NULL;
  pthread_mutex_unlock(&lock);
}

void lk_flight_recorder_note_delivery(lk_work *work, lk_event *reached) {
  lk_flight_record *past = call_of(work->serial);
  if (past->work == work) past->work = NULL;
  if (!reached) return;
  if (past->serial != work->serial) {
    work->communicator->device->table->event_destroy(work->communicator->device, reached);
    return;
  }
  past->done = work->queued;
  past->reached = reached;
  past->last_before_delivery = call_count;
  work->queued = NULL;
}

void lk_flight_recorder_describe(char recent[LK_RECENT_CALLS][256]) {
  pthread_mutex_lock(&lock);
  for (uint64_t age = 0; age < LK_RECENT_CALLS && age < call_count; age++) {
    lk_text text = lk_text_over(recent[LK_RECENT_CALLS - 1 - age], sizeof recent[0]);
    lk_text_add(&text, "#%llu ", (unsigned long long)(call_count - age));
    lk_descriptor_describe(&call_of(call_count - age)->call, &text);
  }
  pthread_mutex_unlock(&lock);
}

/* A failed device counts as not pending. Whoever waits for the device reports the failure. */
static bool is_pending(const lk_flight_record *past, lk_event *event) {
  bool passed = true;
  lk_device *device = past->communicator->device;
  return event && device->table->event_peek(device, event, &passed) == LK_OK && !passed;
}

static bool is_unfinished(const lk_flight_record *past) {
  if (!past->communicator || past->channel->broken) return false;
  return is_pending(past, past->work ? past->work->queued : past->done);
}

static bool share_stream(const lk_flight_record *a, const lk_flight_record *b) {
  return a->communicator && b->communicator && a->communicator->stream == b->communicator->stream;
}

lk_blockage lk_flight_recorder_find_blockage(void) {
  lk_blockage found = {0};
  for (uint64_t serial = oldest_serial(); serial <= call_count && !found.awaited; serial++) {
    const lk_flight_record *past = call_of(serial);
    if (past->reached && is_unfinished(past) && !is_pending(past, past->reached)) found.awaited = past;
  }
  for (uint64_t serial = oldest_serial(); found.awaited && serial <= found.awaited->serial; serial++) {
    const lk_flight_record *past = call_of(serial);
    if (share_stream(past, found.awaited) && is_unfinished(past)) return (lk_blockage){past, found.awaited};
  }
  return (lk_blockage){0};
}

bool lk_flight_recorder_is_behind(const lk_blockage *blockage, const lk_call_id *id) {
  if (!blockage->stuck) return false;
  const lk_channel *channel = lk_flight_recorder_channel(id);
  for (uint64_t serial = blockage->stuck->serial + 1; serial <= call_count; serial++) {
    const lk_flight_record *past = call_of(serial);
    if (past->channel != channel || past->sequence != id->sequence || !past->communicator) continue;
    /* A call starts only after whatever the compute stream held when the call was made. */
    return share_stream(past, blockage->stuck) || serial > blockage->awaited->last_before_delivery;
  }
  return false;
}

void lk_flight_recorder_describe_last(lk_text *text) {
  char recent[LK_RECENT_CALLS][256] = {0};
  lk_flight_recorder_describe(recent);
  int last = LK_RECENT_CALLS - 1;
  while (last > 0 && !recent[last][0]) last--;
  lk_text_add(text, "%s", recent[last]);
}
