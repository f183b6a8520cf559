/* Turns a transfer into NCCL calls. A communicator's state is its ncclComm_t. */
#pragma once

#include "comm/transport.h"

#include <nccl.h>

/* A result of ncclInProgress means that NCCL will queue the work on the communicator's stream later. */
ncclResult_t lk_nccl_issue(const lk_communicator *communicator, const lk_transfer *transfer);

static inline bool lk_nccl_failed(ncclResult_t result) {
  return result != ncclSuccess && result != ncclInProgress;
}
