/* Copies between the host and a GPU pass through a ring of pinned slots, because a copy from ordinary memory
 * may block the host, and so that the caller's buffer is free as soon as the call returns.
 *
 *
 * A large upload crosses the bus on a stream of its own, while earlier kernels still run. Those may be
 * using its destination, so it lands beside the slot, and the compute stream copies it from there. */
#pragma once

#include "device/table.h"

LK_BEGIN_C

enum { LK_CUDA_SLOTS = 16, LK_CUDA_SLOT_BYTES = 1 << 20 };

typedef struct lk_cuda_slot {
  char *bytes;
  char *landing;    /* as many, in device memory */
  lk_event *copied; /* until this passes, the GPU may be using either */
} lk_cuda_slot;

typedef struct lk_cuda_staging {
  void *pinned, *landings;
  lk_stream *stream;
  lk_cuda_slot slots[LK_CUDA_SLOTS];
  unsigned turn;
} lk_cuda_staging;

lk_status lk_cuda_staging_open(lk_device *device, lk_cuda_staging *staging);
/* This also undoes an open that failed. */
void lk_cuda_staging_close(lk_cuda_staging *staging);

/* This waits only when the host is a whole ring ahead of the GPU. */
lk_status lk_cuda_upload(lk_device *device, void *to, const void *host, size_t bytes);
lk_status lk_cuda_download(lk_device *device, void *host, const void *from, size_t bytes);

LK_END_C
