/* What a rank sends on its link to a porter. Nothing comes back. A link within a host carries only ARRIVE,
 * which is answered with the job's memory, and is otherwise there to close when either process dies. */
#pragma once

#include "base/hash.h"
#include "comm/board.h"
#include "comm/job.h"

typedef enum lk_update {
  LK_ARRIVE,
  LK_POST,
  LK_VERIFIED,
  LK_NOTE,
  LK_DROPOUT,
  LK_STATUS,
  LK_END,
  LK_STEP
} lk_update;

/* ARRIVE is the rank, as an int32_t. The next four are about the sender's own row of a board, and start with
 * the lane's name. */

typedef struct lk_post_update {
  lk_lane_name lane;
  uint64_t sequence;
  lk_descriptor call;
  uint64_t seal;
} lk_post_update;

/* Covers what the ranks take on trust rather than compare, such as a gather's rows. A wrong size would give
 * Gloo's caller bytes that nobody sent, or make it abort. */
static inline uint64_t lk_post_seal(const lk_descriptor *call) {
  int64_t facts[] = {call->eager, call->device_type, call->dtype, call->shape.ndim};
  return lk_hash_add(lk_hash_add(LK_HASH_START, facts, sizeof facts), call->shape.size,
                     (size_t)call->shape.ndim * sizeof *call->shape.size);
}

typedef struct lk_verified_update {
  lk_lane_name lane;
  uint64_t count;
} lk_verified_update;

typedef struct lk_note_update {
  lk_lane_name lane;
  lk_note note;
} lk_note_update;

typedef struct lk_dropout_update {
  lk_lane_name lane;
  lk_dropout dropout;
} lk_dropout_update;

typedef struct lk_status_update {
  int64_t finishing;
  lk_facts facts;
} lk_status_update;

/* It goes just before the first post after a step, so that a rank that is killed has left its trail here too.
 */
typedef struct lk_step_update {
  int64_t steps;
  lk_site site;
} lk_step_update;

typedef struct lk_end_update {
  int32_t failed;
  int32_t is_victim; /* the cause is the sender's own report, and the rank that it blames has a better one */
  lk_cause cause;    /* of the first failure that the sender knows */
} lk_end_update;

enum { LK_MAX_UPDATE_BYTES = 1 << 17 };
_Static_assert(sizeof(lk_note_update) <= LK_MAX_UPDATE_BYTES &&
                   sizeof(lk_status_update) <= LK_MAX_UPDATE_BYTES,
               "every update fits");
