/* Opens, drives and closes NCCL communicators. They are non-blocking, because only such a one can be aborted
 * while its peers are stuck or dead. The price is that any call may be left in progress, and must be polled
 * before anything else is done. */
#include "backends/nccl/transport.h"

#include "backends/cuda/context.h"
#include "backends/nccl/calls.h"
#include "base/threads.h"

#include <stdio.h>
#include <string.h>

_Static_assert(sizeof(ncclUniqueId) <= sizeof(lk_unique_id), "a unique_id holds NCCL's id");

static const double flush_seconds = 10, nap_seconds = 100e-6;

static lk_status check(const lk_device *device, const char *call, ncclResult_t result) {
  if (!lk_nccl_failed(result)) return LK_OK;
  char reason[1024];
  const char *detail = ncclGetLastError(NULL);
  snprintf(reason, sizeof reason, "%s%s%s", ncclGetErrorString(result),
           *detail ? "; last NCCL warning: " : "", detail);
  lk_cuda_explain(device, call, reason);
  return LK_ERROR_COMM;
}

static lk_status make_unique_id(lk_unique_id *unique_id) {
  ncclUniqueId id;
  ncclResult_t result = ncclGetUniqueId(&id);
  if (lk_nccl_failed(result)) {
    return LK_FAIL(LK_ERROR_COMM, "ncclGetUniqueId failed on rank %d: %s", lk_job_rank(),
                   ncclGetErrorString(result));
  }
  memcpy(unique_id->bytes, &id, sizeof id);
  return LK_OK;
}

/* This only begins to connect. The first transfer polls until that is complete. */
static lk_status connect_communicator(lk_communicator *communicator, const lk_unique_id *unique_id) {
  ncclUniqueId id;
  memcpy(&id, unique_id->bytes, sizeof id);
  ncclConfig_t config = NCCL_CONFIG_INITIALIZER;
  config.blocking = 0;
  ncclComm_t comm = NULL;
  LK_TRY(lk_cuda_select(communicator->device));
  LK_TRY(check(communicator->device, "ncclCommInitRankConfig",
               ncclCommInitRankConfig(&comm, communicator->size, id, communicator->index, &config)));
  communicator->state = comm;
  return LK_OK;
}

static ncclResult_t state_of(ncclComm_t comm) {
  ncclResult_t state = ncclSuccess, asked = ncclCommGetAsyncError(comm, &state);
  return asked == ncclSuccess ? state : asked;
}

static lk_status poll_communicator(const lk_communicator *communicator, bool *in_progress) {
  ncclResult_t state = state_of(communicator->state);
  *in_progress = state == ncclInProgress;
  return check(communicator->device, "an NCCL communicator", state);
}

static lk_status check_communicator(lk_communicator *communicator) {
  bool in_progress = false;
  return poll_communicator(communicator, &in_progress);
}

static lk_status advance(lk_communicator *communicator, lk_transfer *transfer, lk_advance *result) {
  int64_t *issued = &transfer->cursor[0];
  bool in_progress = false;
  *result = LK_STALLED;
  if (!*issued) {
    LK_TRY(poll_communicator(communicator, &in_progress));
    if (in_progress) return LK_OK;
    LK_TRY(lk_cuda_select(communicator->device));
    LK_TRY(check(communicator->device, "an NCCL collective", lk_nccl_issue(communicator, transfer)));
    *issued = true;
  }
  /* Until the call is on the stream, an event recorded there would pass before it. */
  LK_TRY(poll_communicator(communicator, &in_progress));
  if (!in_progress) *result = LK_FINISHED;
  return LK_OK;
}

/* An idle stream does not mean that NCCL's proxy has sent everything that the peers need. */
static bool flush(ncclComm_t comm) {
  if (lk_nccl_failed(ncclCommFinalize(comm))) return false;
  double deadline = lk_clock_now() + flush_seconds;
  while (state_of(comm) == ncclInProgress && lk_clock_now() < deadline) lk_clock_sleep(nap_seconds);
  return state_of(comm) == ncclSuccess;
}

static void disconnect(lk_communicator *communicator, bool abandon) {
  if (abandon) lk_cuda_faults_halt(communicator->device);
  if (!abandon && flush(communicator->state))
    ncclCommDestroy(communicator->state);
  else
    ncclCommAbort(communicator->state);
}

const lk_transport lk_nccl_transport = {.name = "nccl",
                                        .device_type = LK_DEVICE_CUDA,
                                        .queued = true,
                                        .make_unique_id = make_unique_id,
                                        .connect = connect_communicator,
                                        .advance = advance,
                                        .check = check_communicator,
                                        .disconnect = disconnect};
