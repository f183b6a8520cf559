/* A work is a call in flight. It is submitted to its channel, and finishes when the transport is done with
 * it. The script's thread then delivers its result. It is destroyed once it is both delivered and released.
 */
#pragma once

#include "base/heap.h"
#include "base/trace.h"
#include "comm/group.h"
#include "tensor/claim.h"

#include <sys/queue.h>

struct lk_work {
  lk_group *group;
  lk_channel *channel;
  lk_descriptor call;
  uint64_t sequence, serial; /* These number the call in its channel, and among all calls of this rank. */
  lk_span span;
  bool connects;                 /* It is a communicator's first call, which needs every member to start. */
  const lk_transport *transport; /* It is NULL if the call moves no data. */
  lk_communicator *communicator;
  lk_transfer transfer;
  int64_t *rows, *offsets; /* These are indexed by member. */
  lk_descriptor source;    /* For a scatter, this is the descriptor that its source posted. */

  /* These belong to the script's thread. The tensors are aliases, so their memory stays valid whatever the
   * script does. */
  lk_tensor *input, *output;
  lk_tensor *target;     /* If the caller's tensor had to be copied, the result is written back here. */
  lk_claim claim;        /* An async call claims its tensor until it is delivered. */
  lk_claim output_claim; /* It claims an output that it was given too. */
  lk_event *queued;
  uint64_t capture;                 /* This is the number of the graph capture that holds the call, or 0. */
  bool divides;                     /* The call is an average, of which the transport takes only the sum. */
  bool is_divided, is_not_replayed; /* See lk_request. */
  bool changes_input;
  bool is_awaited; /* A wait for it has begun, and a prompt may be running inside that wait. */
  bool delivered, released;
  TAILQ_ENTRY(lk_work) in_undelivered, in_writing_back, in_abandoned;

  /* The progress lock guards these until `finished` is set. */
  bool agreed;
  bool prepared; /* `transfer` is complete. */
  lk_status status;
  char *failure;
  lk_work *next_in_channel;
  atomic_bool finished;
};

static inline bool lk_work_is_root(const lk_work *work) {
  return work->transfer.root == work->channel->board.index;
}

/* Keeps the thread's message as the work's failure, unless it already has one. */
void lk_work_fail(lk_work *work, lk_status status);
/* Returns the work's status. A failure's message becomes the thread's. */
lk_status lk_work_status(const lk_work *work);
/* Lists a work that has been submitted as undelivered. */
void lk_work_track(lk_work *work);
/* Frees a work that is not tracked. */
void lk_work_destroy(lk_work *work);
/* Forbids the uses of the request's tensors that would race with the work, until the work is delivered. */
void lk_work_claim(lk_work *work, const lk_request *request);
/* Allocates the result and completes `transfer`. A gather or a scatter must first be agreed, because the
 * other descriptors give its sizes. Call it on the script's thread, without the progress lock. */
lk_status lk_work_prepare(lk_work *work);

/* Call this before a new call. It frees the finished works that nobody holds, and reports any that failed. It
 * also delivers the results that are still to be written to the memory of `next_input`, which may be NULL. */
lk_status lk_works_tidy(const lk_tensor *next_input);
/* Waits for every undelivered work, once the script has ended. */
lk_status lk_works_finish(void);
/* Returns an undelivered work of that graph capture, or NULL. */
const lk_work *lk_works_find_undelivered(uint64_t capture);
void lk_job_count_collective(void);
