/* The CUDA back end keeps a context for each device. An lk_stream is a cudaStream_t, and an lk_event a
 * cudaEvent_t.
 *
 * Staging is the ring of pinned memory through which the host copies (staging.h).
 * A fault is a kernel's report of a bad index (fault.h).
 * A fast path uses tensor cores or one of NVIDIA's libraries, and has a self-check (self_check.h).
 * In kernels/, a team is the threads that reduce one row (team.cuh), and a pack is the elements that one
 * thread moves at once (pack.cuh).
 *
 * The invariant is that every kernel runs on the compute stream, and that every way into the back end first
 * selects its device. */
#pragma once

#include "backends/cuda/fault.h"
#include "backends/cuda/staging.h"
#include "device/kernel.h"

#include <cuda_runtime_api.h>

LK_BEGIN_C

enum { LK_CUDA_WORKSPACE_BYTES = 32 << 20 }; /* what cuBLASLt asks for on Hopper */

typedef struct lk_cuda_context {
  void *workspace; /* scratch for one op at a time, which the compute stream's order guarantees */
  lk_cuda_staging staging;
  lk_cuda_faults faults;
  bool withholds_faults;     /* during a wait whose caller could not pass one on */
  struct lk_cuda_blas *blas; /* made by the first product, because that is slow */
  struct cudnnContext *dnn;  /* likewise, by the first convolution */
} lk_cuda_context;

extern const lk_device_table lk_cuda_table;

static inline lk_cuda_context *lk_cuda_context_of(const lk_device *device) {
  return (lk_cuda_context *)device->context;
}

static inline cudaStream_t lk_cuda_compute_stream(const lk_device *device) {
  return (cudaStream_t)device->compute;
}

/* Makes the device current. Every way into the back end begins with this. */
lk_status lk_cuda_select(const lk_device *device);
/* Finds whether an event has passed. Unlike the table's query, it reports no fault. */
lk_status lk_cuda_poll(const lk_device *device, lk_event *event, bool *passed);

/* Leaves the message for a failed call of CUDA or one of its libraries. */
void lk_cuda_explain(const lk_device *device, const char *call, const char *reason);
lk_status lk_cuda_check(const lk_device *device, const char *call, cudaError_t error);

#define LK_CUDA_CALL(device, function, ...) lk_cuda_check(device, #function, function(__VA_ARGS__))
#define LK_CUDA_TRY(device, function, ...) LK_TRY(LK_CUDA_CALL(device, function, __VA_ARGS__))

LK_END_C
