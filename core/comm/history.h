/* This rank's latest calls: for reports, and to find the one that its GPU is stuck in. It belongs to the
 * script's thread, but for lk_history_describe. */
#pragma once

#include "comm/work.h"

typedef struct lk_past_call {
  uint64_t serial; /* counts this rank's calls from 1 */
  lk_lane *lane;
  uint64_t sequence;
  lk_descriptor call;

  /* The rest is for a call that is queued on a device. */
  lk_link *link;
  lk_work *work;     /* until it is delivered; from then on the events are the history's */
  lk_event *done;    /* on the link's stream, after the call */
  lk_event *reached; /* on the compute stream, just before that waits for `done` */
  uint64_t last_before_delivery;
} lk_past_call;

/* Before the first call in a lane. */
lk_status lk_history_add_lane(const lk_group *group, const lk_lane *lane);
/* For a work that has just been submitted to its lane. */
void lk_history_add(lk_work *work);
/* For a queued work, as the compute stream is made to wait for it. Takes both events, unless
 * `reached` is NULL. */
void lk_history_note_delivery(lk_work *work, lk_event *reached);
void lk_history_release_events(void);

/* The lane must have had a call. */
lk_call_id lk_history_id(const lk_lane *lane, uint64_t sequence);
/* NULL if this rank has made no call in the lane that the id names. */
const lk_lane *lk_history_lane(const lk_call_id *id);
void lk_history_describe(char recent[LK_RECENT_CALLS][256]);

typedef struct lk_blockage {
  const lk_past_call *stuck;   /* NULL unless the compute stream has run up to a call that has not ended */
  const lk_past_call *awaited; /* that call, which is `stuck` or behind it on one stream */
} lk_blockage;

lk_blockage lk_history_find_blockage(void);
/* Whether a call that this rank has made cannot start until the stuck one has ended. */
bool lk_history_is_behind(const lk_blockage *blockage, const lk_call_id *id);
