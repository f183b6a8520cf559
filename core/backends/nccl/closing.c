#include "backends/nccl/closing.h"

#include "backends/nccl/calls.h"
#include "base/heap.h"
#include "base/threads.h"

#include <stdatomic.h>

/* Peers need the data that is flushed. Nothing depends on the freeing, which the end of the process does too,
 * so a rank waits for that only briefly. After an abort it must exit before its launcher loses patience. */
static const double flush_seconds = 10, destroy_seconds = 1, abort_seconds = 0.5, nap_seconds = 200e-6;

static ncclComm_t *finalizing;
static size_t finalizing_count, finalizing_capacity;
static atomic_int threads_running;

ncclResult_t lk_nccl_state(ncclComm_t comm) {
  ncclResult_t state = ncclSuccess, asked = ncclCommGetAsyncError(comm, &state);
  return asked == ncclSuccess ? state : asked;
}

static void *run_abort(void *comm) {
  ncclCommAbort(comm);
  atomic_fetch_sub(&threads_running, 1);
  return NULL;
}

static void *run_destroy(void *comm) {
  ncclCommDestroy(comm);
  atomic_fetch_sub(&threads_running, 1);
  return NULL;
}

/* With no thread to be had, blocking here is better than leaving a kernel to spin. */
static void start(void *(*run)(void *), ncclComm_t comm) {
  atomic_fetch_add(&threads_running, 1);
  if (lk_thread_start("lk-nccl", run, comm) != LK_OK) run(comm);
}

void lk_nccl_abort(ncclComm_t comm) { start(run_abort, comm); }

/* An idle stream does not mean that NCCL's proxy has sent everything that the peers need. */
void lk_nccl_finalize(ncclComm_t comm) {
  if (LK_RESERVE(finalizing, finalizing_capacity, finalizing_count + 1) != LK_OK ||
      lk_nccl_failed(ncclCommFinalize(comm)))
    lk_nccl_abort(comm);
  else
    finalizing[finalizing_count++] = comm;
}

/* A destroy waits for the peers to finalize, and ranks hold their communicators in different orders. That is
 * why none is destroyed until all have been finalized. */
void lk_nccl_await_closed(void) {
  double deadline = lk_clock_now() + flush_seconds;
  for (size_t i = 0; i < finalizing_count; i++) {
    while (lk_nccl_state(finalizing[i]) == ncclInProgress && lk_clock_now() < deadline)
      lk_clock_sleep(nap_seconds);
  }
  deadline = lk_clock_now() + (finalizing_count > 0 ? destroy_seconds : abort_seconds);
  for (size_t i = 0; i < finalizing_count; i++)
    start(lk_nccl_state(finalizing[i]) == ncclSuccess ? run_destroy : run_abort, finalizing[i]);
  finalizing_count = 0;
  while (atomic_load(&threads_running) > 0 && lk_clock_now() < deadline) lk_clock_sleep(nap_seconds);
}
