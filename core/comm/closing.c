#include "comm/closing.h"

#include "comm/channel.h"
#include "device/capturing.h"

void lk_channel_disconnect(lk_channel *channel) {
  for (int type = 0; type < LK_DEVICE_TYPE_COUNT; type++) {
    lk_communicator *communicator = &channel->communicators[type];
    if (!communicator->state) continue;
    if (lk_transport_for((lk_device_type)type)->queued) lk_capture_release_communicator(communicator);
    lk_transport_for((lk_device_type)type)->disconnect(communicator, channel->broken);
    communicator->state = NULL;
  }
}

static const lk_communicator *queued_communicator(const lk_channel *channel) {
  for (int type = 0; type < LK_DEVICE_TYPE_COUNT; type++) {
    if (channel->communicators[type].state && lk_transport_for((lk_device_type)type)->queued)
      return &channel->communicators[type];
  }
  return NULL;
}

static bool is_drained(lk_device *device, lk_stream *stream) {
  lk_event *event = NULL;
  bool passed = false;
  if (device->table->event_create(device, &event) != LK_OK) return false;
  if (device->table->event_record(device, event, stream) == LK_OK)
    device->table->event_peek(device, event, &passed);
  device->table->event_destroy(device, event);
  return passed;
}

/* No stream can be asked during a capture. A graph's collectives are part of the compute stream. */
static bool is_busy_on_gpu(const lk_channel *channel) {
  const lk_communicator *communicator = queued_communicator(channel);
  if (!communicator) return false;
  lk_device *device = communicator->device;
  return (channel->first && channel->first->communicator == communicator) || lk_is_capturing() ||
         !is_drained(device, communicator->stream) ||
         (communicator->was_captured && !is_drained(device, device->compute));
}

/* An abort cannot end while another communicator's kernel spins, and a call that is queued behind an aborted
 * one would send its garbage on. The peers are told before anything is aborted, since an abort may release
 * them with no data. */
void lk_channel_abort(lk_channel *failed, lk_channel *channels) {
  if (!queued_communicator(failed)) {
    lk_channel_disconnect(failed);
    return;
  }
  for (lk_channel *other = channels; other; other = other->next) {
    bool is_beside = other->board.name.generation == failed->board.name.generation;
    if (other->broken || !is_beside || !is_busy_on_gpu(other)) continue;
    lk_channel_status(failed); /* This makes the failure the thread's message. */
    lk_channel_drop_out(other);
  }
  for (lk_channel *channel = channels; channel; channel = channel->next) {
    if (channel->broken) lk_channel_disconnect(channel);
  }
}

void lk_communicators_await_closed(void) {
  for (int type = 0; type < LK_DEVICE_TYPE_COUNT; type++) {
    const lk_transport *transport = lk_transport_for((lk_device_type)type);
    if (transport && transport->await_closed) transport->await_closed();
  }
}
