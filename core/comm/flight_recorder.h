/* The flight recorder keeps this rank's latest calls. Reports show them, and the watchdog searches them for
 * the call in which a GPU is stuck. Only the script's thread may use it, except to describe the calls. */
#pragma once

#include "comm/work.h"

typedef struct lk_flight_record {
  uint64_t serial; /* A rank numbers all its calls from 1. */
  lk_channel *channel;
  uint64_t sequence;
  lk_descriptor call;

  /* The remaining fields are for a call that is queued on a device. */
  lk_communicator *communicator;
  lk_work *work;     /* It is NULL once the work is delivered, and the record then owns the events. */
  lk_event *done;    /* This event follows the call on the communicator's stream. */
  lk_event *reached; /* This one is on the compute stream, just before that waits for `done`. */
  uint64_t last_before_delivery; /* This was the latest serial when the work was delivered. */
} lk_flight_record;

/* Call this before the first call in a channel. */
lk_status lk_flight_recorder_add_channel(const lk_group *group, const lk_channel *channel);
/* Records a work that has just been submitted to its channel. */
void lk_flight_recorder_add(lk_work *work);
/* Notes that the compute stream now waits for a queued work. Unless `reached` is NULL, the recorder takes
 * over that event and the work's own. */
void lk_flight_recorder_note_delivery(lk_work *work, lk_event *reached);
void lk_flight_recorder_release_events(void);

/* Returns the id of a call. The channel must have had at least one. */
lk_call_id lk_flight_recorder_id(const lk_channel *channel, uint64_t sequence);
/* Returns the channel that an id names, or NULL if this rank has made no call in it. */
const lk_channel *lk_flight_recorder_channel(const lk_call_id *id);
void lk_flight_recorder_describe(char recent[LK_RECENT_CALLS][256]);
void lk_flight_recorder_describe_last(lk_text *text);

/* A blockage exists when the compute stream has run up to a call that has not ended. Otherwise both are NULL.
 */
typedef struct lk_blockage {
  const lk_flight_record *stuck;   /* This is the oldest unfinished call on the stream of `awaited`. */
  const lk_flight_record *awaited; /* The compute stream waits for this call. */
} lk_blockage;

lk_blockage lk_flight_recorder_find_blockage(void);
/* Returns whether a call that this rank has made cannot start until the stuck one has ended. */
bool lk_flight_recorder_is_behind(const lk_blockage *blockage, const lk_call_id *id);
