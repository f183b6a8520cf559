/* Closes NCCL communicators without ever blocking the script's thread in NCCL.
 *
 * ncclCommAbort and ncclCommDestroy block even on a non-blocking communicator. Both free device memory, which
 * waits for every kernel, including another communicator's that spins. Both may also wait until the other
 * ranks of the host have closed their ends. So each runs on a thread of its own, and is waited for only until
 * a deadline. One thread would not do: NCCL 2.27.3 can neither revoke nor group its aborts. */
#pragma once

#include <nccl.h>

/* Returns the communicator's asynchronous state. */
ncclResult_t lk_nccl_state(ncclComm_t comm);
/* Starts to stop the communicator's kernels and to free it. */
void lk_nccl_abort(ncclComm_t comm);
/* Starts to flush a communicator whose stream is idle. lk_nccl_await_closed destroys it. */
void lk_nccl_finalize(ncclComm_t comm);
void lk_nccl_await_closed(void);
