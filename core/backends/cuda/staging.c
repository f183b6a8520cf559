#include "backends/cuda/staging.h"

#include "backends/cuda/context.h"
#include "capture/capture.h"

#include <string.h>

static const size_t slot_bytes = LK_CUDA_SLOT_BYTES, ring_bytes = (size_t)LK_CUDA_SLOTS * LK_CUDA_SLOT_BYTES;

/* A smaller copy takes less time than the calls that would hide it. */
static const size_t least_overlapped = 64 << 10;

lk_status lk_cuda_staging_open(lk_device *device, lk_cuda_staging *staging) {
  LK_CUDA_TRY(device, cudaMalloc, &staging->landings, ring_bytes);
  LK_TRY(device->table->stream_create(device, false, &staging->stream));
  LK_CUDA_TRY(device, cudaHostAlloc, &staging->pinned, ring_bytes, cudaHostAllocDefault);
  for (size_t i = 0; i < LK_CUDA_SLOTS; i++) {
    staging->slots[i].bytes = (char *)staging->pinned + i * slot_bytes;
    staging->slots[i].landing = (char *)staging->landings + i * slot_bytes;
    LK_TRY(device->table->event_create(device, &staging->slots[i].copied));
  }
  return LK_OK;
}

void lk_cuda_staging_close(lk_cuda_staging *staging) {
  for (int i = 0; i < LK_CUDA_SLOTS && staging->slots[i].copied; i++) {
    cudaEventDestroy((cudaEvent_t)staging->slots[i].copied);
  }
  if (staging->pinned) cudaFreeHost(staging->pinned);
  if (staging->stream) cudaStreamDestroy((cudaStream_t)staging->stream);
  cudaFree(staging->landings);
}

static lk_cuda_slot *next_slot(const lk_device *device) {
  lk_cuda_staging *staging = &lk_cuda_context_of(device)->staging;
  return &staging->slots[staging->turn++ % LK_CUDA_SLOTS];
}

static lk_status queue_copy(lk_device *device, const lk_cuda_slot *slot, void *to, const void *from,
                            size_t bytes, enum cudaMemcpyKind direction) {
  LK_TRY(lk_cuda_select(device));
  LK_CUDA_TRY(device, cudaMemcpyAsync, to, from, bytes, direction, lk_cuda_compute_stream(device));
  return device->table->event_record(device, slot->copied, device->compute);
}

static lk_status send_slot(lk_device *device, const lk_cuda_slot *slot, void *to, size_t bytes) {
  if (bytes < least_overlapped)
    return queue_copy(device, slot, to, slot->bytes, bytes, cudaMemcpyHostToDevice);
  lk_stream *stream = lk_cuda_context_of(device)->staging.stream;
  LK_TRY(lk_cuda_select(device));
  LK_CUDA_TRY(device, cudaMemcpyAsync, slot->landing, slot->bytes, bytes, cudaMemcpyHostToDevice,
              (cudaStream_t)stream);
  LK_TRY(lk_stream_follow(device, device->compute, device, stream));
  return queue_copy(device, slot, to, slot->landing, bytes, cudaMemcpyDeviceToDevice);
}

/* A staging slot would hold something else by the time of a replay, so the capture keeps the bytes. */
static lk_status capture_upload(lk_device *device, void *to, const void *host, size_t bytes) {
  void *kept = NULL;
  LK_TRY(lk_cuda_select(device));
  LK_TRY(lk_capture_add_constant(host, bytes, &kept));
  return device->table->copy_from_peer(device, to, device, kept, bytes);
}

/* Which uploads have to wait depends on timing. If those reported faults, the ranks would raise a shared one
 * in different steps, and some would be left in a collective. So only every 256th upload reports, which still
 * stops a loop that has no other wait. */
static lk_status await_vacancy(lk_device *device, const lk_cuda_slot *slot) {
  static uint64_t uploads;
  if (++uploads % 256 == 0) return lk_event_await(device, slot->copied);
  bool vacant = false;
  LK_TRY(lk_cuda_poll(device, slot->copied, &vacant));
  if (vacant) return LK_OK;
  lk_cuda_context *context = lk_cuda_context_of(device);
  bool withheld = context->withholds_faults;
  context->withholds_faults = true;
  lk_status status = lk_event_await(device, slot->copied);
  context->withholds_faults = withheld;
  return status;
}

lk_status lk_cuda_upload(lk_device *device, void *to, const void *host, size_t bytes) {
  if (lk_is_capturing()) return capture_upload(device, to, host, bytes);
  for (size_t done = 0; done < bytes; done += slot_bytes) {
    const lk_cuda_slot *slot = next_slot(device);
    LK_TRY(await_vacancy(device, slot));
    size_t length = LK_MIN(slot_bytes, bytes - done);
    memcpy(slot->bytes, (const char *)host + done, length);
    LK_TRY(send_slot(device, slot, (char *)to + done, length));
  }
  return LK_OK;
}

/* The host empties each slot while the GPU fills the later ones. The stream orders a slot's earlier use
 * before this. */
static lk_status download_ringful(lk_device *device, char *host, const char *from, size_t bytes) {
  const lk_cuda_slot *slots[LK_CUDA_SLOTS];
  size_t count = 0;
  for (size_t done = 0; done < bytes; done += slot_bytes) {
    const lk_cuda_slot *slot = slots[count++] = next_slot(device);
    size_t length = LK_MIN(slot_bytes, bytes - done);
    LK_TRY(queue_copy(device, slot, slot->bytes, from + done, length, cudaMemcpyDeviceToHost));
  }
  for (size_t i = 0; i < count; i++) {
    LK_TRY(lk_event_await(device, slots[i]->copied));
    memcpy(host + i * slot_bytes, slots[i]->bytes, LK_MIN(slot_bytes, bytes - i * slot_bytes));
  }
  return LK_OK;
}

lk_status lk_cuda_download(lk_device *device, void *host, const void *from, size_t bytes) {
  for (size_t done = 0; done < bytes; done += ring_bytes) {
    LK_TRY(download_ringful(device, (char *)host + done, (const char *)from + done,
                            LK_MIN(ring_bytes, bytes - done)));
  }
  return LK_OK;
}
