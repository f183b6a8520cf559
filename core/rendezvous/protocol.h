/* These are the updates that a rank sends on its link to a host leader. A link within a host carries only
 * ARRIVE, which is answered with the job memory. It otherwise exists to close when either process dies. No
 * other update has an answer. */
#pragma once

#include "base/hash.h"
#include "comm/board.h"
#include "job/job.h"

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
 * the channel's name. */

typedef struct lk_post_update {
  lk_channel_name channel;
  uint64_t sequence;
  lk_descriptor call;
  uint64_t seal;
} lk_post_update;

/* The seal is a checksum of the fields that ranks take on trust and do not compare, such as a gather's rows.
 * A wrong size would give Gloo's caller bytes that nobody sent, or make it abort. */
static inline uint64_t lk_post_seal(const lk_descriptor *call) {
  int64_t facts[] = {call->eager, call->device_type, call->dtype, call->shape.ndim};
  return lk_hash_add(lk_hash_add(LK_HASH_START, facts, sizeof facts), call->shape.size,
                     (size_t)call->shape.ndim * sizeof *call->shape.size);
}

typedef struct lk_verified_update {
  lk_channel_name channel;
  uint64_t count;
} lk_verified_update;

typedef struct lk_note_update {
  lk_channel_name channel;
  lk_note note;
} lk_note_update;

typedef struct lk_dropout_update {
  lk_channel_name channel;
  lk_dropout_reason dropout;
} lk_dropout_update;

typedef struct lk_status_update {
  int64_t finishing;
  lk_activity activity;
} lk_status_update;

/* This is sent just before the first post after a step, so that other hosts have the trail of a rank that is
 * killed. */
typedef struct lk_step_update {
  int64_t steps;
  lk_site site;
} lk_step_update;

typedef struct lk_end_update {
  int32_t failed;
  int32_t is_victim; /* The cause is the sender's own report, and the rank that it blames has a better one. */
  lk_cause cause;    /* This is the first failure that the sender knows of. */
} lk_end_update;

enum { LK_MAX_UPDATE_BYTES = 1 << 17 };
_Static_assert(sizeof(lk_note_update) <= LK_MAX_UPDATE_BYTES &&
                   sizeof(lk_status_update) <= LK_MAX_UPDATE_BYTES,
               "every update fits");
