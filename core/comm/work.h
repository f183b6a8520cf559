/* A collective in flight. */
#pragma once

#include "autograd/graph.h"
#include "base/trace.h"
#include "comm/group.h"
#include "tensor/claim.h"

#include <sys/queue.h>

struct lk_work {
  lk_group *group;
  lk_lane *lane;
  lk_descriptor call;
  uint64_t sequence, serial; /* in its lane, and among all of this rank's calls */
  lk_span span;
  bool connects;                 /* the first call of a link, which needs every member to start it */
  const lk_transport *transport; /* NULL when nothing moves */
  lk_link *link;
  lk_transfer transfer;
  int64_t *rows, *offsets; /* by member */
  lk_descriptor source;    /* a scatter's, as its source posted it */

  /* These belong to the script's thread. The tensors are aliases, so their memory stays whatever the script
   * does. */
  lk_tensor *input, *output;
  lk_tensor *target; /* where an in-place result goes, when `input` had to be a copy */
  lk_node *node;     /* the result's, if it is in a graph */
  lk_claim claim;    /* on the tensor of an async call, until it is settled */
  lk_event *queued;
  uint64_t recording; /* the number of the recording that it is in, or 0 */
  bool divides;       /* an average that the transport only sums */
  bool changes_input;
  bool is_awaited;        /* a prompt may run inside that wait */
  bool settled, released; /* its result has been delivered; its owner has let go of it */
  TAILQ_ENTRY(lk_work) in_unsettled, in_writing_back, in_abandoned;

  /* These are guarded by the progress lock until `finished`. */
  bool agreed;
  bool prepared; /* `transfer` is complete */
  lk_status status;
  char *failure;
  lk_work *next_in_lane;
  atomic_bool finished;
};

/* Keeps the thread's message as the work's failure, unless it has one. */
void lk_work_fail(lk_work *work, lk_status status);
/* For a work that has been submitted. It is destroyed once it is both settled and released. */
void lk_work_track(lk_work *work);
/* For one that has not. */
void lk_work_destroy(lk_work *work);
/* Forbids, until the work is settled, the uses of its tensor that would race with it. */
void lk_work_claim(lk_work *work, const lk_tensor *tensor);
/* Before a new call: frees finished works that nobody holds, reporting any that failed, and delivers the
 * results that are still to be written to the memory of `next_input`, which may be NULL. */
lk_status lk_works_tidy(const lk_tensor *next_input);

/* One of that recording's, or NULL. */
const lk_work *lk_works_find_unsettled(uint64_t recording);
void lk_job_count_collective(void);

/* Allocates the result and completes `transfer`. A gather or scatter must wait for agreement, which tells the
 * sizes. Called on the script's thread, without the lock. */
lk_status lk_work_prepare(lk_work *work);

/* Gives a new result a node, where its input requires a gradient. Only all_gather's has a backward; the
 * others' raise, rather than drop a gradient in silence. */
lk_status lk_work_record(lk_work *work, lk_tensor *input);
lk_status lk_work_attach(lk_work *work);
