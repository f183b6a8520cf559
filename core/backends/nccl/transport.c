/* Opens, drives and closes NCCL communicators. They are non-blocking, because only such a one can be aborted
 * while its peers are stuck or dead. The price is that any call may be left in progress, and must be polled
 * before anything else is done. */
#include "backends/nccl/transport.h"

#include "backends/cuda/context.h"
#include "backends/nccl/calls.h"
#include "backends/nccl/closing.h"
#include "job/job.h"

#include <stdio.h>
#include <stdlib.h>
#include <string.h>

_Static_assert(sizeof(ncclUniqueId) <= sizeof(lk_unique_id), "a unique_id holds NCCL's id");

/* Slurm's --gpus-per-task puts each task in a cgroup with only its own GPU. NCCL still tries to map the
 * memory of the host's other ranks, and its error does not say why that fails. */
static void add_slurm_advice(void) {
  int visible = 0, ranks = lk_job_local_size();
  if (!getenv("SLURM_JOB_ID") || getenv("NCCL_HOSTID")) return;
  if (cudaGetDeviceCount(&visible) != cudaSuccess || visible >= ranks) return;
  lk_error_set(
      "%s. This rank sees %d GPU%s, but its host has %d ranks, and NCCL needs each to see the others' "
      "GPUs. Give srun --gpus-per-node=%d in place of --gpus-per-task, or add --gpu-bind=none",
      lk_error_message(), visible, visible == 1 ? "" : "s", ranks, ranks);
}

static lk_status check(const lk_device *device, const char *call, ncclResult_t result) {
  if (!lk_nccl_failed(result)) return LK_OK;
  char reason[1024];
  const char *detail = ncclGetLastError(NULL);
  snprintf(reason, sizeof reason, "%s%s%s", ncclGetErrorString(result),
           *detail ? "; last NCCL warning: " : "", detail);
  lk_cuda_explain(device, call, reason);
  add_slurm_advice();
  return LK_ERROR_COMM;
}

/* An older NCCL lets a thread have only one call in progress. A send that is still connecting and a recv make
 * two. The library that is loaded may be older than the header. */
static lk_status check_version(void) {
  int version = 0;
  ncclGetVersion(&version);
  if (version >= NCCL_VERSION(2, 27, 0)) return LK_OK;
  return LK_FAIL(
      LK_ERROR_DEVICE,
      "collectives on GPUs need NCCL 2.27 or later, but the one that was loaded is %d.%d.%d. Install a "
      "newer one, and put its folder first in LD_LIBRARY_PATH",
      version / 10000, version / 100 % 100, version % 100);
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
  LK_TRY(check_version());
  LK_TRY(lk_cuda_select(communicator->device));
  LK_TRY(check(communicator->device, "ncclCommInitRankConfig",
               ncclCommInitRankConfig(&comm, communicator->size, id, communicator->index, &config)));
  communicator->state = comm;
  return LK_OK;
}

static lk_status poll_communicator(const lk_communicator *communicator, bool *in_progress) {
  ncclResult_t state = lk_nccl_state(communicator->state);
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

static void disconnect(lk_communicator *communicator, bool abandon) {
  if (abandon) {
    lk_cuda_faults_halt(communicator->device);
    lk_nccl_abort(communicator->state);
  } else {
    lk_nccl_finalize(communicator->state);
  }
}

const lk_transport lk_nccl_transport = {.name = "nccl",
                                        .device_type = LK_DEVICE_CUDA,
                                        .queued = true,
                                        .make_unique_id = make_unique_id,
                                        .connect = connect_communicator,
                                        .advance = advance,
                                        .check = check_communicator,
                                        .disconnect = disconnect,
                                        .await_closed = lk_nccl_await_closed};
